"""Ops of neural networks. `lanewise.nn` gathers them."""
