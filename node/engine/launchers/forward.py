"""Passes a listening socket's connections on to another address, byte for byte."""

import asyncio
import socket
from contextlib import closing, suppress


async def forward(listener: socket.socket, host: str, port: int) -> None:
    """Cancelling breaks open connections, as a local rank's death would. New connections then wait in the backlog."""
    loop, connections = asyncio.get_running_loop(), set[asyncio.Task[None]]()
    try:
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
            except ConnectionError:
                continue
            connections.add(task := asyncio.create_task(_proxy(accepted, host, port)))
            task.add_done_callback(connections.discard)
    finally:
        for task in connections:
            task.cancel()


async def _proxy(accepted: socket.socket, host: str, port: int) -> None:
    accepted.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    near_reader, near_writer = await asyncio.open_connection(sock=accepted)
    with closing(near_writer), suppress(OSError):
        far_reader, far_writer = await asyncio.open_connection(host, port)
        with closing(far_writer):
            await asyncio.gather(_pump(near_reader, far_writer), _pump(far_reader, near_writer))


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(2**18):
            writer.write(data)
            await writer.drain()
