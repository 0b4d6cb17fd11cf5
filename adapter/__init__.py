"""What ranks and routers say to each other, and the sockets that carry it."""
