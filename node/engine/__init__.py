"""Starts, watches, restarts and stops a node's ranks."""
