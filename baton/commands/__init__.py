"""`baton serve`, `node`, `router` and `status`."""
