"""Who may call which route, and how often."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from aiohttp import web
from prometheus_client import Counter

from router.api.image_links import FILES
from router.errors import ApiError
from router.front_door.door import FrontDoor
from router.tenant import Tenant
from router.tenants.keyring import Caller, Keyring
from router.tenants.quota import Limited, Quota

_OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})

CALLER = web.RequestKey("caller", Caller)  # absent if the request lacks a key that it needs
QUOTA = web.RequestKey("quota", Quota)  # on a request that has a caller
_COUNTED = web.RequestKey("counted", ExitStack)  # on a request for a model's work


def tenant_of(request: web.Request) -> Tenant:
    caller = request.get(CALLER)
    return caller.tenant if caller else Tenant()


def viewer_of(request: web.Request) -> Tenant | None:
    """None for an admin, who sees everything."""
    return None if request[CALLER].is_admin else request[CALLER].tenant


def require_admin(request: web.Request) -> None:
    if CALLER not in request:
        raise no_key()
    if not request[CALLER].is_admin:
        raise ApiError(403, "Only this router's --admin-key may change the cluster.", code="admin_key_required")


def stop_counting(request: web.Request) -> None:
    """The request stays open, but no longer counts among its tenant's requests at once."""
    request[_COUNTED].close()


def no_key() -> ApiError:
    message = "Send a key of this server as `Authorization: Bearer KEY` or `x-api-key: KEY`."
    return ApiError(401, message, code="invalid_api_key")


class Access:
    def __init__(self, keyring: Keyring, door: FrontDoor, limited: Counter) -> None:
        self._keyring, self._door, self._limited = keyring, door, limited
        self._quotas: dict[str, Quota] = {}  # by the tenant's name, so they outlast a change of the file

    def identify(self, request: web.Request) -> None:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        keys = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        if caller := self._keyring.caller([key.strip() for key in keys if key]):
            request[CALLER], request[QUOTA] = caller, self._quota(caller.tenant)
        self._door.admit(request, has_key=caller is not None and request.path not in _OPEN_PATHS)

    @contextmanager
    def admitted(self, request: web.Request) -> Iterator[None]:
        """Checks the key, and counts the request against its tenant's limits for as long as it is open."""
        path = request.path
        if CALLER not in request and path not in _OPEN_PATHS and not _is_checked_by_handler(request):
            raise no_key()
        # A tenant at its limit must still be able to cancel.
        if request.method != "POST" or CALLER not in request or path.startswith("/ranks") or path.endswith("/cancel"):
            yield
            return
        quota = request[QUOTA]
        try:
            with request.setdefault(_COUNTED, ExitStack()) as counted:
                quota.admit(time.monotonic())
                counted.enter_context(quota.held())
                yield
        except Limited as refusal:
            self._limited.labels(quota.tenant.name, refusal.limit).inc()
            raise

    def quota_of(self, name: str) -> Quota | None:
        """None if there is no such tenant."""
        tenant = self._keyring.tenant(name)
        return None if tenant is None else self._quota(tenant)

    def _quota(self, tenant: Tenant) -> Quota:
        quota = self._quotas.setdefault(tenant.name, Quota(tenant))
        quota.tenant = tenant
        return quota

    @staticmethod
    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        if _COUNTED in request:
            response.headers.update(request[QUOTA].headers(time.monotonic()))


def _is_checked_by_handler(request: web.Request) -> bool:
    """A node may register with the cluster secret, the status page asks for the key, and an image's URL is signed."""
    is_image = request.method in ("GET", "HEAD") and request.path.startswith(FILES)
    return is_image or (request.method, request.path) in (("POST", "/ranks"), ("GET", "/"))
