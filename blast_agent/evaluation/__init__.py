"""Episodes, normalised returns and the forgetting measures."""
