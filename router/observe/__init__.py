"""What operators see: the request log, traces, and the status page with its history."""
