"""Hosts and ports as text."""

import re

_ADDRESS = re.compile(r"(?:tcp://)?(?:\[([0-9a-f:.]+)\]|([a-z0-9][a-z0-9._-]{0,252})):([0-9]{1,5})/?", re.IGNORECASE)


def address_of(host: str, port: int, scheme: str = "tcp") -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def reachable(bound: str) -> str:
    """The host at which this machine reaches a socket that is bound to `bound`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound)


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address.strip())
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(f"{address[:100]!r} is not an address like tcp://HOST:PORT")
    return match[1] or match[2], int(match[3])
