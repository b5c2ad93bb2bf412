"""The callback that gives a Stable-Baselines3 loop a memory."""
