"""A sharded rank's lead uses no CPU while it waits, so like a GPU rank it is watched by the length of its step."""

import psutil

from tests.processes import serve, until_gone
from tests.system.calls import later, stream


def test_a_hung_step_is_noticed_long_before_the_step_timeout(tiny, faults):
    flags = ("--ranks", "mixed=1", "--tp", 2, "--freeze-timeout", 6, "--served-model-name", "tiny")
    with serve(tiny, *flags, env=faults.env) as server:
        expected = stream(server.started())
        with faults.planted("stick", at=10):
            result = later(stream, server)
            until_gone([psutil.Process(faults.victim())])
        server.expect("was killed, because its step no longer advanced")
        assert result() == expected
