"""Offline learners and the memory policy that they produce."""
