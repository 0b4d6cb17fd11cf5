"""Gets a picture's file: out of a data URL, or from a host that the operator has listed."""

import asyncio
import binascii
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from adapter.version import VERSION
from router import limits
from router.errors import invalid
from router.generate.conversation import PicturePart

_ADVICE = "Send the picture as data:image/png;base64,..."
_SLICE = 256 * 1024  # characters
_REDIRECTS = (301, 302, 303, 307, 308)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": f"baton/{VERSION}"}


def is_data(part: PicturePart) -> bool:
    return part.url[:64].lstrip().lower().startswith("data:")


def read_data(part: PicturePart) -> bytes:
    """Blocks. The file says what kind it is, whatever the URL claims."""
    head, _, text = part.url.partition(",")
    data = b"".join(map(unquote_to_bytes, _slices(text)))
    if "base64" not in head.lower():
        return data
    try:  # tools wrap lines, drop the padding, or use the alphabet for URLs
        data = data.translate(_URL_SAFE, b" \t\r\n=")
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error:
        raise invalid(part.path, "has data that is not base64.") from None


def _slices(text: str) -> Iterator[str]:
    """Cut before escapes. Unquoting makes an object of each, so a whole body of them would take gigabytes."""
    start = 0
    while (end := text.find("%", start + _SLICE)) > 0:
        yield text[start:end]
        start = end
    yield text[start:]


async def fetch(part: PicturePart, hosts: tuple[str, ...]) -> bytes:
    if len(part.url) > limits.URL_LENGTH:
        raise invalid(part.path, f"is no data URL, and has more than {limits.URL_LENGTH} characters. {_ADVICE}")
    try:
        async with (
            asyncio.timeout(limits.FETCH_SECONDS),
            aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False) as session,
        ):
            url = URL(part.url.strip())
            for redirects in range(limits.REDIRECTS + 1):
                _check(url, hosts, part.path, "redirects to" if redirects else "is")
                async with session.get(url, allow_redirects=False) as reply:
                    if reply.status not in _REDIRECTS:
                        return await _read(reply, part.path)
                    url = url.join(URL(reply.headers.get("Location", "")))
    except TimeoutError:
        raise invalid(part.path, f"took more than {limits.FETCH_SECONDS} s to fetch.") from None
    except (aiohttp.ClientError, ValueError) as error:  # their messages may quote the server, or name its address
        raise invalid(part.path, f"could not be fetched ({type(error).__name__}).") from None
    raise invalid(part.path, f"redirects more than {limits.REDIRECTS} times.")


def _check(url: URL, hosts: tuple[str, ...], path: str, verb: str) -> None:
    if url.scheme not in ("http", "https") or not url.host_subcomponent:
        raise invalid(path, f"{verb} something other than an http, https or data URL. {_ADVICE}")
    host = url.host_subcomponent.rstrip(".")
    names = [f"{host}:{url.port}", *[host] * url.is_default_port()]
    if not any(name.endswith(each[1:]) if each[0] == "*" else name == each for each in hosts for name in names):
        problem = f"{verb} a URL on {names[-1][:300]}, which the router's --allowed-media-domains does not list."
        raise invalid(path, f"{problem} {_ADVICE}")


async def _read(reply: aiohttp.ClientResponse, path: str) -> bytes:
    if reply.status != 200:
        raise invalid(path, f"could not be fetched: its server answered {reply.status}.")
    file = bytearray()
    async for piece in reply.content.iter_any():
        file += piece
        if max(len(file), reply.content_length or 0) > limits.FETCHED_BYTES:
            raise invalid(path, f"has more than {limits.FETCHED_BYTES} bytes. Scale it down.")
    return bytes(file)
