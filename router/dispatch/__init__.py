"""The life of a request in a router: its queue, its attempts, and its recovery."""
