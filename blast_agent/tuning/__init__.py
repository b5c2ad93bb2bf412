"""The search over λ, and the processes that run its trials."""
