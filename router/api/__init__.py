"""OpenAI's HTTP API, on top of a gateway to the ranks."""
