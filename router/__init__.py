"""The HTTP front: it owns each request and hands it from rank to rank."""
