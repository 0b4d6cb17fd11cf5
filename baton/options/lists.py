"""Reads the lists that flags take, as people type them."""

import re
from collections.abc import Iterable

from yarl import URL

from adapter.addresses import address_of, split_address
from adapter.roles import Role
from node.settings import StartupError

MAX_RANKS = 256
_VERSION = r"[A-Za-z0-9._-]{1,64}"


def items(*texts: str | None) -> list[str]:
    return [item for text in texts for item in re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", text or "")) if item]


def roles(text: str | None) -> tuple[Role, ...]:
    found: list[Role] = []
    for item in items(text):
        name, _, count = item.lower().partition("=")
        if name not in tuple(Role) or not re.fullmatch(r"[0-9]{1,3}", count := count or "1"):
            raise StartupError(
                f"--ranks takes ROLE=N, as in prefill=1,decode=1, not {item!r}. Roles: {', '.join(Role)}."
            )
        found += [Role(name)] * int(count)
    if text is not None and not 0 < len(found) <= MAX_RANKS:
        raise StartupError(f"--ranks asks for {len(found)} ranks. A node runs from 1 to {MAX_RANKS}.")
    return tuple(found)


def counts(text: str, flag: str, most: int) -> list[int]:
    found: set[int] = set()
    for item in items(re.sub(r"\s*(-|\u2013|\.\.)\s*", "-", text)) or [""]:
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", item)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= most:
            raise StartupError(f"{flag} takes numbers from 1 to {most}, such as 2, 1-4 or 2,4,8, not {item!r}.")
        found.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(found)


def version(text: str) -> str:
    if (name := text.strip()) and not re.fullmatch(_VERSION, name):
        raise StartupError(
            f"--model-version takes up to 64 letters, digits, dots, dashes and underscores, not {text!r}."
        )
    return name


def percents(texts: Iterable[str]) -> dict[str, float]:
    found = {}
    for item in items(*(re.sub(r"\s*%", "", text) for text in texts)):
        match = re.fullmatch(rf"({_VERSION})=([0-9]*\.?[0-9]+)", item)
        if not match or float(match[2]) > 100 or match[1] in found:
            raise StartupError(
                f"--traffic takes VERSION=PERCENT, once for a version and up to 100, such as v2=10, not {item!r}."
            )
        found[match[1]] = float(match[2])
    return found


def ports(text: str | None, flag: str) -> tuple[int, ...]:
    for item in items(text):
        if not re.fullmatch(r"[0-9]{1,5}", item) or int(item) > 65535:
            raise StartupError(f"{flag} takes ports from 0 to 65535, with commas between, not {item!r}.")
    return tuple(map(int, items(text)))


def addresses(texts: Iterable[str], flag: str) -> tuple[str, ...]:
    try:
        return tuple(dict.fromkeys(address_of(*split_address(item)) for item in items(*texts)))
    except ValueError as error:
        raise StartupError(f"{flag}: {error}.") from None


def urls(texts: Iterable[str], flag: str, example: str = "http://HOST:8000") -> list[str]:
    """A router's base URLs. People also paste the one that they give to OpenAI's client."""
    found = []
    for item in items(*texts):
        try:
            url = URL(item if "://" in item else f"http://{item}")
            if url.scheme not in ("http", "https") or not url.host or not url.port:
                raise ValueError
        except ValueError:
            raise StartupError(f"{flag} takes a URL like {example}, not {item!r}.") from None
        found.append(str(url).rstrip("/").removesuffix("/v1"))
    return found
