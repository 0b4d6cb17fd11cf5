"""Chooses the ranks of a route. It reads payloads and reservations, and changes neither."""
