"""A running rank: its core, and the three threads that drive it (steps, control socket and handoff)."""
