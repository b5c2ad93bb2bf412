"""Stable-Baselines3's side: the recorder, agents, the fast learner and warm starts."""
