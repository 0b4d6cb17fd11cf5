"""How the workers of a sharded rank form a group, and how its lead calls its followers."""
