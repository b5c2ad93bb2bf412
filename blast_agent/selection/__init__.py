"""Heuristics, weighting and pruners: pure functions of arrays."""
