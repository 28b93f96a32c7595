"""Reverse and forward differentiation, as interceptors. `lanewise` gathers the public names."""
