import asyncio

import uvloop

from router.runtime import RouterRuntime
from router.settings import DispatchSettings


def test_ticks_go_on_while_the_calm_comes_and_goes():
    async def main():
        runtime = RouterRuntime(DispatchSettings(poll_interval=0.02, rank_timeout=0.5), None)
        ticks = []
        runtime.dispatcher.tick = ticks.append
        try:
            async with asyncio.timeout(30):
                while len(ticks) < 4:
                    runtime.dispatcher.monitor.calm = not runtime.dispatcher.monitor.calm
                    runtime.flush_soon()
                    await asyncio.sleep(0)
        finally:
            runtime.stop()
        assert ticks == sorted(set(ticks))

    uvloop.run(main())
