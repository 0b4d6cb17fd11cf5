import asyncio
from itertools import pairwise

from router.runtime import RouterRuntime
from router.settings import DispatchSettings

TURN = 1 / 128  # seconds; a power of two, so that sums are exact
POLL_TURNS = 8


class ManualClockLoop(asyncio.SelectorEventLoop):
    turn = 0

    def time(self):
        return self.turn * TURN


def tick_gaps(slow_at):
    """The turns between ticks, over four seconds in which `slow_at(turn)` says whether ticks may be slow."""

    async def main():
        loop, ticks = asyncio.get_running_loop(), []
        runtime = RouterRuntime(DispatchSettings(poll_interval=POLL_TURNS * TURN), None)
        runtime.dispatcher.tick = lambda now: ticks.append(loop.turn)
        try:
            for loop.turn in range(512):
                runtime.dispatcher.monitor.can_tick_slowly = slow_at(loop.turn)
                runtime.flush_soon()
                for _ in range(3):  # the flush, the timer that it may set, and that tick
                    await asyncio.sleep(0)
        finally:
            runtime.stop()
        return {later - earlier for earlier, later in pairwise(ticks)}

    with asyncio.Runner(loop_factory=ManualClockLoop) as runner:
        return runner.run(main())


def test_ticks_keep_the_poll_interval_while_slow_ticks_are_switched_on_and_off():
    assert tick_gaps(lambda turn: turn % 2 == 1) == {POLL_TURNS}


def test_a_router_with_nothing_due_ticks_less_often_than_it_would_poll():
    assert min(tick_gaps(lambda turn: True)) > POLL_TURNS
