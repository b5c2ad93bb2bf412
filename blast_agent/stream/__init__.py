"""Stream files, and the runner that learns them."""
