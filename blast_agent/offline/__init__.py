"""Offline training of the memory policy."""
