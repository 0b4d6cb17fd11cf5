"""The engine, its ranks, and the models that they run."""
