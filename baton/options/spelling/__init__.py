"""Turns a command line in vLLM's spelling, and a --config file, into Baton's own flags before typer reads them."""
