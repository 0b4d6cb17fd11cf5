"""Loads a rank's model, warms it up, and gives it a scheduler."""
