"""The paged KV cache: its memory, who holds each block, and the prefix cache."""
