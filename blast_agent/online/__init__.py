"""The stream runner and its learner."""
