"""Changes of the world, and whether two sets of rows are of one world."""
