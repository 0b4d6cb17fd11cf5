"""A tenant's limits on requests at once and on tokens a minute, as one router process counts them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from router.errors import ApiError
from router.tenant import Tenant


class Limited(ApiError):
    def __init__(self, limit: str, message: str, seconds: float) -> None:
        super().__init__(429, message, code="rate_limit_exceeded", retry_after=max(math.ceil(seconds), 1))
        self.limit = limit


class Quota:
    """Tokens fill a bucket that drains at the tenant's rate, and that holds one minute's worth.

    A prompt is admitted only if it fits. Outputs are counted as they come and never cut off, so they can overfill it.
    """

    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self._open = 0
        self._level = self._measured_at = 0.0

    def admit(self, now: float) -> None:
        """Raises `Limited` unless there is room for one more request."""
        if (limit := self.tenant.max_requests) and self._open >= limit:
            raise Limited(
                "requests", f"Tenant {self.tenant.name} has reached its limit of {limit} requests at once.", 1
            )
        self.check(1, now)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Counts an HTTP request or a job that has been admitted."""
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    def check(self, tokens: int, now: float) -> None:
        if not (limit := self.tenant.tokens_per_minute):
            return
        if tokens > limit:
            message = f"The request has {tokens} tokens, and tenant {self.tenant.name} may use {limit} a minute."
            raise Limited("tokens", f"{message} Send less at once.", 60)
        if (excess := self.spend(0, now) + tokens - limit) > 0:
            message = f"Tenant {self.tenant.name} has reached its limit of {limit} tokens a minute."
            raise Limited("tokens", message, 60 * excess / limit)

    def spend(self, tokens: int, now: float) -> float:
        """A negative count is a refund. Returns the bucket's level."""
        drained = (now - self._measured_at) * (self.tenant.tokens_per_minute or 0) / 60
        self._level, self._measured_at = max(max(self._level - drained, 0) + tokens, 0), now
        return self._level

    def headers(self, now: float) -> dict[str, str]:
        """OpenAI's, for the limits that the tenant has."""
        limits = {}
        if limit := self.tenant.max_requests:
            limits["requests"] = limit, self._open, float(self._open >= limit)
        if limit := self.tenant.tokens_per_minute:
            level = self.spend(0, now)
            limits["tokens"] = limit, math.ceil(level), 60 * level / limit
        headers = {}
        for name, (limit, used, seconds) in limits.items():
            headers[f"x-ratelimit-limit-{name}"] = str(limit)
            headers[f"x-ratelimit-remaining-{name}"] = str(max(limit - used, 0))
            headers[f"x-ratelimit-reset-{name}"] = f"{math.ceil(seconds)}s"
        return headers
