"""A request as the HTTP layer and the dispatcher both see it."""

from collections.abc import Callable
from enum import StrEnum

from msgspec import Struct

from adapter.card import Card, ImageCard
from adapter.results import Result
from adapter.roles import Stage
from adapter.work import TextWork, Work
from router.tenant import Tenant


class Outcome(StrEnum):
    STOP = "stop"  # a stop token or string, or the whole of an image or an embedding
    LENGTH = "length"
    CANCELLED = "cancelled"  # the client left
    INVALID = "invalid"  # the model can't serve the request, or no rank is large enough (400)
    OVERLOADED = "overloaded"  # the queue is full, or the request waited there too long (429)
    NO_ROUTE = "no_route"  # some stage has no rank (503)
    FAILED = "failed"  # the request failed on every rank that tried it (500)

    @property
    def is_error(self) -> bool:
        """Whether the fault is the server's."""
        return self in (Outcome.OVERLOADED, Outcome.NO_ROUTE, Outcome.FAILED)


class End(Struct, frozen=True):
    outcome: Outcome
    message: str = ""


class Refusal(Exception):
    """The request was not admitted."""

    def __init__(self, outcome: Outcome, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome


class Model(Struct, frozen=True):
    name: str
    card: Card  # the same object for as long as ranks serve the model
    card_id: str
    max_tokens: int  # of a text request, prompt and output together: the context, or less if the caches are smaller
    lora: str = ""  # the digest, if it is an adapter
    parent: str | None = None  # an adapter's base model
    processor: str = ""  # if it takes pictures: as in the payloads of the ranks that get them
    fingerprint: str | None = None  # of the weights that were drawn for one request, if its traffic is divided

    @property
    def base(self) -> str:
        """The model that its ranks name. Adapters share its queue and its metrics."""
        return self.parent or self.name


class Origin(Struct, frozen=True):
    """The HTTP request that a request is part of."""

    id: str = ""  # its x-request-id
    trace: dict[str, str] = {}  # its traceparent and tracestate headers
    tenant: Tenant = Tenant()


class Request(Struct, eq=False):
    """One sequence or one image. An HTTP request with several choices makes several."""

    id: str
    model: Model
    work: Work
    # Gets each result once and in order, whatever happens to the ranks, then one `End`. Prompt scores come before
    # the first token. It is called on the event loop and must not block, raise or call the gateway.
    deliver: Callable[[Result | End], None]
    priority: int = 0  # lower goes first
    origin: Origin = Origin()

    # The dispatcher fills these in before it delivers anything.
    route: dict[Stage, str] = {}  # the rank ids of the latest attempt, in order
    cached_tokens: int = 0
    fingerprint: str | None = None  # of the weights that give its results, which change only if they are gone
    version: str = ""  # the name of those
    checkpoint: bytes | None = None  # the latest of an image or a video

    @property
    def log_id(self) -> str:
        return self.origin.id or self.id

    @property
    def lora(self) -> str:
        """The adapter's digest as the request began, which its name may no longer have."""
        return self.work.lora

    @property
    def tokens(self) -> int:
        """Of the prompt, or the latent tokens of the image or video."""
        if isinstance(self.work, TextWork):
            return len(self.work.prompt)
        assert isinstance(self.model.card, ImageCard)
        return self.model.card.tokens(self.work.width, self.work.height, self.work.frames)
