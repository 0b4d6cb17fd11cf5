"""The parts that models are built from. Each knows how it is sharded, and which kernel it calls.

Calling a layer gives a new tensor. `into` writes to one that the caller owns, so that a step can be replayed.
"""
