"""Queues of tensors between threads, and uploads that run ahead of the work."""
