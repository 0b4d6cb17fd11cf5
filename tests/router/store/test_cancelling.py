import asyncio
from contextlib import suppress

from router.settings import StoreSettings
from router.store.store import Store


def test_a_caller_is_cancelled_even_if_the_databases_client_drops_that(monkeypatch, tmp_path):
    async def claim(*_):
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        return []

    async def is_cancelled():
        task = asyncio.create_task(Store(StoreSettings(location=str(tmp_path / "store"))).claim("holder", [], 1))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    monkeypatch.setattr("router.store.sqlite.Sqlite.claim", claim)
    assert asyncio.run(is_cancelled())
