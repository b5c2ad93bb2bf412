"""The memory policy: inference, belief and export. Acting needs only NumPy."""
