"""Moves one stage's tensors to the rank that runs the next."""
