"""Every feature at once, on real ranks that are killed and frozen."""
