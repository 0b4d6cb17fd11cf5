"""The commands' flags, in groups, and the settings that they make."""
