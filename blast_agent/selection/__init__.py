"""Choosing the rows to keep: heuristics score them, λ weighs the scores, and a pruner picks."""
