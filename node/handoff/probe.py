"""Checks that another rank's handoff socket can be reached."""

import zmq

from adapter.addresses import address_of
from adapter.auth import Keys
from adapter.handoff import Hello
from node.handoff.transports.caller import Caller
from node.settings import Transport

PROBE_SECONDS = 2.0


def probe(host: str, port: str, keys: Keys | None, transport: Transport = "auto") -> bool:
    """Two ranks that would move KV by NIXL must also manage a read through it."""
    try:
        with Caller(address_of(host, int(port)), keys, PROBE_SECONDS) as caller:
            greeting, _ = caller.ask(Hello(), Hello)
        if transport != "nixl" or greeting.beacon is None:
            return True
        from node.handoff.transports.nixl import reads_beacon

        return reads_beacon(greeting.beacon, PROBE_SECONDS)
    except (ValueError, OSError, zmq.ZMQError):
        return False
