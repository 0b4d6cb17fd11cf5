"""The HTTP server: access, bodies, streams, and the routes for clients and for operators."""
