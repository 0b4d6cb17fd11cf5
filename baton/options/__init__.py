"""The flags of `serve`, `node` and `router`, in groups, and the settings that they make."""
