"""Consolidation, retraining and tuning on one run folder."""
