"""What a router knows of its ranks: discovery, polling, and the registry of models and pools."""
