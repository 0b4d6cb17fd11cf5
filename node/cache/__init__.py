"""The paged cache: its memory, who holds each block, and the prefix cache. docs/cache.md draws it."""
