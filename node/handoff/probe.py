"""Tries the link to another rank's handoff socket."""

import zmq

from adapter.auth import Keys
from adapter.sockets import address_of, dial, split_address
from adapter.wire import encode
from node.handoff.messages import Hello
from node.settings import Transport

PROBE_SECONDS = 2.0


def probe(host: str, port: str, keys: Keys | None, transport: Transport = "auto") -> bool:
    try:
        address = address_of(*split_address(address_of(host, int(port))))
        with zmq.Context() as context, dial(context, address, keys) as dealer:
            dealer.send_multipart([b"", encode(Hello())], zmq.NOBLOCK)
            return bool(dealer.poll(int(1000 * PROBE_SECONDS))) and dealer.recv_multipart() == [b"", encode(Hello())]
    except (ValueError, zmq.ZMQError):
        return False
