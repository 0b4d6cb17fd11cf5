"""Host memory and files below the cache: what is saved there, and when it comes back. See docs/tiers.md."""
