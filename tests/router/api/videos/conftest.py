from contextlib import ExitStack, closing

import openai
import pytest

from router.settings import StoreSettings
from tests.router.api import cards
from tests.router.api.gateway import Server
from tests.valkey import ValkeyServer


@pytest.fixture
def location(request, tmp_path):
    """SQLite, unless the test's parameter is "valkey"."""
    if getattr(request, "param", "sqlite") == "sqlite":
        yield str(tmp_path / "store")
        return
    with ValkeyServer(tmp_path) as valkey:
        yield valkey.url


@pytest.fixture
def new_router(location, monkeypatch):
    """Routers that share a store. Each has the `openai` package's `videos`."""
    monkeypatch.setattr("router.api.jobs.CLAIM_SECONDS", 0.02)
    monkeypatch.setattr("router.api.jobs.WRITE_SECONDS", 0.01)
    with ExitStack() as stack:

        def new_router(card=cards.ANIMATOR, seconds=3600, room=2**30, **options):
            store = StoreSettings(location=location, seconds=seconds, tenant_bytes=room)
            served = {"film": card, "painter": cards.PAINTER}
            server = stack.enter_context(closing(Server(served, store=store, **options)))
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
            server.videos = stack.enter_context(client).videos
            return server

        yield new_router
