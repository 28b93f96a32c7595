"""The parallel device: one tensor with a component on each of several devices, or of ranks."""
