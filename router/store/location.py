"""From the value of --store to a database."""

import os
from pathlib import Path

from platformdirs import user_data_path

from router.store.entries import Database
from router.store.sqlite import Sqlite

_FILE = "store.sqlite"
_SCHEMES = {"redis": "redis", "rediss": "rediss", "valkey": "redis", "valkeys": "rediss", "unix": "unix"}


def open_database(location: str | None) -> Database:
    """Opens no file and no socket yet. Raises `ValueError`, whose message never quotes a password."""
    if not location:
        return Sqlite(user_data_path("baton") / _FILE)
    scheme, is_url, rest = location.partition("://")
    if not is_url and ":" in location and location.rpartition(":")[2].isdigit():
        raise ValueError("a server's address needs its scheme, as in valkey://HOST:6379")
    if not is_url or scheme.lower() == "sqlite":
        # As in SQLAlchemy, sqlite:///a is relative and sqlite:////a is absolute.
        name = rest.removeprefix("/") if is_url else location
        path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111  pathlib's raises for an unknown user
        return Sqlite(path / _FILE if path.is_dir() or location.endswith("/") else path)
    if scheme.lower() not in _SCHEMES:
        raise ValueError(f"give a file, or a URL whose scheme is one of {', '.join(_SCHEMES)}")
    from router.store.valkey import Valkey  # few routers need it, and it takes a while to import

    try:
        return Valkey(f"{_SCHEMES[scheme.lower()]}://{rest}")
    except ValueError:
        raise ValueError(
            "the URL is malformed, or has an unknown option. Percent-encode any of /?#@[] in a password"
        ) from None
