"""Names for requests and replies. They are unique, but no secrets."""

from random import getrandbits  # `secrets` would take a system call for each


def new_id() -> str:
    return getrandbits(96).to_bytes(12).hex()
