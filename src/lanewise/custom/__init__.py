"""Short ways to make an op of a Python function."""
