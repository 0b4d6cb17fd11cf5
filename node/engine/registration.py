"""Tells routers of this node's ranks. Routers share nothing and keep nothing, so each is told, again and again."""

import asyncio
import logging
import socket
from collections.abc import Sequence

import aiohttp
import msgspec
from yarl import URL

from adapter.auth import Keys
from adapter.registration import REPEAT_SECONDS, SIGNATURE_HEADER, Registration

log = logging.getLogger("baton.engine")


async def keep_registering(
    routers: Sequence[str], registration: Registration, keys: Keys | None, api_key: str | None
) -> None:
    body = msgspec.json.encode(registration)
    outcomes: dict[str, str] = {}

    async def post(url: URL, host: str) -> str:
        headers = {"Content-Type": "application/json", "Host": url.host_port_subcomponent or ""}
        if keys:
            headers[SIGNATURE_HEADER] = keys.sign(body)
        elif api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        name = url.host if url.scheme == "https" else None
        try:
            async with http.post(
                url.with_host(host) / "ranks", data=body, headers=headers, server_hostname=name
            ) as reply:
                return "" if reply.ok else f"{reply.status} {(await reply.text(errors='replace'))[:300]!r}"
        except (aiohttp.ClientError, TimeoutError) as error:
            return str(error) or "no answer"

    async def register(router: str) -> None:
        url = URL(router)
        try:
            found = await asyncio.get_running_loop().getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
            problems = await asyncio.gather(
                *(post(url, host) for host in sorted({str(entry[4][0]) for entry in found}))
            )
            problem = problems[0] if all(problems) else ""
        except OSError as error:
            problem = str(error)
        if outcomes.get(router) != problem:
            outcomes[router] = problem
            if problem:
                log.warning("can't register with %s, and will keep trying: %s", router, problem)
            else:
                log.info("registered with %s", router)

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=REPEAT_SECONDS)) as http:
        while True:
            await asyncio.gather(*map(register, routers), asyncio.sleep(REPEAT_SECONDS))
