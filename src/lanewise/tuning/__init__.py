"""Choosing among a launch's configurations."""
