"""What outlives a request or its router: stored responses and videos, in SQLite or in Valkey."""
