"""The ways in which a worker reads another's cache: shared memory, TCP and NIXL."""
