"""Unique ids for requests and replies."""

import secrets


def new_id() -> str:
    return secrets.token_hex(12)
