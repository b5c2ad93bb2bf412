"""Where transitions come from, and a view of the agent that made them."""
