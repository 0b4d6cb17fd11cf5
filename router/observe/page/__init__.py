"""The status page, and the data that it polls."""
