import asyncio

import uvloop

from router.runtime import Cluster
from router.settings import DispatchSettings


def test_ticks_go_on_while_the_calm_comes_and_goes():
    async def main():
        cluster = Cluster(DispatchSettings(poll_interval=0.02, rank_timeout=0.5), None)
        ticks = []
        cluster.dispatcher.tick = ticks.append
        try:
            async with asyncio.timeout(30):
                while len(ticks) < 4:
                    cluster.dispatcher.watch.calm = not cluster.dispatcher.watch.calm
                    cluster.flush_soon()
                    await asyncio.sleep(0)
        finally:
            cluster.stop()
        assert ticks == sorted(set(ticks))

    uvloop.run(main())
