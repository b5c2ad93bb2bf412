"""TensorBoard, terminal tables, videos and exports."""
