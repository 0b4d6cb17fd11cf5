"""How a command's process runs and ends, and the router processes that it starts."""
