"""The run folder: a catalog and the array files that it names."""
