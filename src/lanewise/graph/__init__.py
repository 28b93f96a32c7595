"""Tracing, optimizing and running graphs. `lanewise` gathers the public names."""
