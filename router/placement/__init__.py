"""Chooses the ranks of a route. It reads payloads and bookings, and changes neither."""
