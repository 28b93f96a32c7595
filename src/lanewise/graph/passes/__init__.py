"""The built-in passes. Each returns a graph that gives the same bits."""
