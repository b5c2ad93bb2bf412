"""Transitions, their spaces, and readers of datasets."""
