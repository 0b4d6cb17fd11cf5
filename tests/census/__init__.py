"""Tries a small model of every causal family in transformers. Run it with `python -m tests.census`."""
