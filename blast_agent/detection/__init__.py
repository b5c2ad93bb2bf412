"""Noticing that the task has changed, and recognising a task that returns."""
