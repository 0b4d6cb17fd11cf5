"""Flags for what a router's clients may do."""

import re
from contextlib import suppress
from dataclasses import dataclass

from yarl import URL

from baton.options import lists
from baton.options.flags import flag
from node.settings import StartupError
from node.weights.paths import expanded
from router.front_door.tls import server_context
from router.limits import MIB
from router.settings import HttpSettings, ImageLimits, StoreSettings, VideoLimits
from router.store.location import open_database
from router.tenants.file import BadTenants, Tenants, parse_tenants

_HTTP = HttpSettings()
_DAY = 86_400


@dataclass
class ClientOptions:
    """Clients"""

    tenants: str | None = flag(None, "A YAML file of tenants, with their keys and limits.", metavar="FILE")
    tls_cert: str | None = flag(None, "Serve HTTPS with this PEM certificate chain.", metavar="FILE")
    tls_key: str | None = flag(None, "Its private key, unless that is in the same file.", metavar="FILE")
    cors_origin: list[str] | None = flag(None, "Pages of this origin may call the API. Repeat it, or give *.")
    header_timeout: float = flag(_HTTP.header_timeout, "Seconds for a request's headers to arrive.", min=0.1)
    body_timeout: float = flag(_HTTP.body_timeout, "Seconds for its body to arrive.", min=0.1)
    max_connections: int = flag(_HTTP.max_connections, "Clients' connections to each router process.", min=1)
    body_memory_mib: int = flag(_HTTP.body_memory // MIB, "For all the bodies that are still arriving.", min=1)
    max_image_side: int = flag(_HTTP.images.side, "The greatest width or height of an image.", min=64, max=4096)
    max_image_pixels: int = flag(_HTTP.images.pixels, "The greatest width times height.", min=4096, max=4096**2)
    max_image_steps: int = flag(_HTTP.images.steps, "The most denoising steps.", min=1, max=1000)
    max_video_frames: int = flag(_HTTP.videos.frames, "The most frames of a video.", min=1, max=10_000)
    max_video_pixels: int = flag(_HTTP.videos.pixels, "The greatest width times height times frames.", min=4096)
    max_video_steps: int = flag(_HTTP.videos.steps, "The most denoising steps of a video.", min=1, max=1000)
    allowed_media_domains: list[str] | None = flag(
        None, "Fetch pictures' URLs from this HOST, *.DOMAIN or HOST:PORT. Repeat it. The default is none."
    )
    store: str | None = flag(
        None, "Keeps responses and videos: an SQLite file, or valkey://HOST:PORT for several routers.", metavar="URL"
    )
    store_days: float = flag(_HTTP.store.seconds / _DAY, "Days for which it keeps each.", min=1e-5, max=36_500)
    store_mib: int = flag(_HTTP.store.tenant_bytes // MIB, "For each tenant, whose oldest then make room.", min=1)

    def __post_init__(self) -> None:
        """Reads the files now, so that a mistake shows before a model is downloaded."""
        self.tenants, self.tls_cert, self.tls_key = map(_absolute, (self.tenants, self.tls_cert, self.tls_key))
        self.cors_origin = list(map(_origin, lists.items(*self.cors_origin or ())))
        self.allowed_media_domains = list(map(_picture_host, lists.items(*self.allowed_media_domains or ())))
        if self.tenants:
            read_tenants(self.tenants)
        self.store = (self.store or "").strip() or None
        try:
            open_database(self.store)
        except ValueError as error:
            raise StartupError(f"--store: {error}.") from None
        if self.tls_key and not self.tls_cert:
            raise StartupError("--tls-key needs --tls-cert.")
        if self.http.tls:
            try:
                server_context(*self.http.tls)
            except ValueError as error:
                raise StartupError(f"--tls-cert and --tls-key: {error}.") from None

    @property
    def http(self) -> HttpSettings:
        return HttpSettings(
            tls=(self.tls_cert, self.tls_key or self.tls_cert) if self.tls_cert else None,
            cors_origins=tuple(self.cors_origin or ()),
            header_timeout=self.header_timeout,
            body_timeout=self.body_timeout,
            max_connections=self.max_connections,
            body_memory=self.body_memory_mib * MIB,
            images=ImageLimits(side=self.max_image_side, pixels=self.max_image_pixels, steps=self.max_image_steps),
            videos=VideoLimits(frames=self.max_video_frames, pixels=self.max_video_pixels, steps=self.max_video_steps),
            picture_hosts=tuple(self.allowed_media_domains or ()),
            store=StoreSettings(location=self.store, seconds=self.store_days * _DAY, tenant_bytes=self.store_mib * MIB),
        )


def read_tenants(path: str) -> Tenants:
    try:
        return parse_tenants(expanded(path).read_bytes())
    except OSError as error:
        raise StartupError(f"--tenants: {path} can't be read: {error.strerror}.") from None
    except BadTenants as error:
        raise StartupError(f"--tenants: {path}, {error}.") from None


def _absolute(path: str | None) -> str | None:
    """Links stay as they are, since Kubernetes changes a mounted file by swapping one."""
    return None if path is None else str(expanded(path.strip()).absolute())


def _picture_host(text: str) -> str:
    """As a URL spells it: in lower case, and with a name that is not ASCII in Punycode."""
    name = text.removeprefix("*.")
    with suppress(ValueError):
        url = URL(name if "://" in name else f"//{name}")
        if url.host_subcomponent and url.path in ("", "/") and not re.search(r"[*@?#\s]", name):
            port = f":{url.explicit_port}" if url.explicit_port else ""
            return "*." * (name != text) + url.host_subcomponent.rstrip(".") + port
    raise StartupError(f"--allowed-media-domains takes a host, as in cdn.example.com or *.example.com; not {text!r}.")


def _origin(text: str) -> str:
    """As a browser sends it: in lower case, with no path and no default port."""
    if text == "*":
        return text
    try:
        url = URL(text)
        if url.scheme and url.host and "*" not in text:
            return f"{url.scheme}://{url.host_port_subcomponent}"
    except ValueError:
        pass
    raise StartupError(f"--cors-origin takes a scheme and a host, as in https://app.example.com, or *; not {text!r}.")
