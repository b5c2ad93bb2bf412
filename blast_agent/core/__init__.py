"""The method as plain functions, which know no thread or process. Start at `loop.py`."""
