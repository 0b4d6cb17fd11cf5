"""What a router is told at start-up."""

from typing import Literal

from msgspec import Struct

Split = Literal["auto", "always"]
Policy = Literal["predicted", "least-loaded", "round-robin"]


class DispatchSettings(Struct, frozen=True, kw_only=True):
    """Times are in seconds."""

    split: Split = "auto"
    policy: Policy = "predicted"
    first_token_target: float = 2.0
    gap_target: float = 0.1
    poll_interval: float = 0.05
    rank_timeout: float = 3.0  # a rank that is silent for this long is taken for frozen or cut off
    max_queue: int = 256  # for each model
    queue_timeout: float = 600.0
    recovery_timeout: float = 60.0  # how long requests wait for a missing role to come back
    rebalance: bool = False
    min_prefill: int = 1  # ranks of each role that rebalancing leaves
    min_decode: int = 1
    traffic: dict[str, float] = {}  # percentages of a model's requests, by the version that is to get them


class ImageLimits(Struct, frozen=True, kw_only=True):
    side: int = 4096
    pixels: int = 2048 * 2048
    steps: int = 1000


class VideoLimits(Struct, frozen=True, kw_only=True):
    """Each frame is also held to the sizes of `ImageLimits`."""

    frames: int = 241
    pixels: int = 1280 * 720 * 129  # of all frames together. Beyond this, Wan's checkpoint outgrows a message.
    steps: int = 200


class StoreSettings(Struct, frozen=True, kw_only=True):
    location: str | None = None  # a file or a URL; None is a file in the user's data folder
    seconds: float = 30 * 86_400.0  # for which an entry is kept
    tenant_bytes: int = 2**30


class HttpSettings(Struct, frozen=True, kw_only=True):
    tls: tuple[str, str] | None = None  # the paths of the certificate and of its key
    cors_origins: tuple[str, ...] = ()
    header_timeout: float = 30.0
    body_timeout: float = 120.0
    keep_alive: float = 10.0  # a stream that has been silent for this long gets an SSE comment
    max_connections: int = 16_384
    body_memory: int = 512 * 2**20
    images: ImageLimits = ImageLimits()
    videos: VideoLimits = VideoLimits()
    picture_hosts: tuple[str, ...] = ()  # from which pictures are fetched: HOST, *.DOMAIN, or either with :PORT
    store: StoreSettings = StoreSettings()
    link_key: bytes = b""  # signs the URLs of images, which then load with no API key


class RouterSettings(Struct, frozen=True, kw_only=True):
    dispatch: DispatchSettings = DispatchSettings()
    ranks: tuple[str, ...] = ()
    rank_names: tuple[str, ...] = ()  # DNS names with a control port; each address of a name is a node
    http: HttpSettings = HttpSettings()
    api_keys: tuple[str, ...] = ()
    admin_key: str | None = None
    tenants: str | None = None  # a path
    secret: str | None = None
    insecure: bool = False  # let other hosts register ranks without a secret
    grace_period: float = 30.0
    rank_metrics: bool = False  # serve the ranks' own metrics too
    workers: int = 1  # processes on the one port
    vllm_metrics: bool = False
    otlp_endpoint: str | None = None  # the whole URL that spans are posted to
