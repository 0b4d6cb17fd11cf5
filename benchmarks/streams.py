"""What the benchmarks that load a real server share. Run those from the repository's root, with `python -m`."""

import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import orjson


@dataclass
class Stream:
    """One streamed completion or chat, as its client saw it. Times are those of `time.perf_counter`."""

    sent: float = field(default_factory=time.perf_counter)
    answered: float = 0.0
    status: int = 0
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # of each token
    logprobs: list[float] = field(default_factory=list)  # of each token, if the body asks for them
    text: str = ""
    error: str | None = None

    @property
    def refused(self) -> bool:
        """One that was shed after its first keep-alive has had its 200, and gets the refusal as an event."""
        return self.status == 429 or '"code":"overloaded"' in (self.error or "")

    async def run(self, http: aiohttp.ClientSession, body: dict[str, Any]) -> "Stream":
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = {"stream": True, "ignore_eos": True, "return_token_ids": True} | body
        try:
            async with http.post(path, data=orjson.dumps(body)) as reply:
                self.answered, self.status, line = time.perf_counter(), reply.status, b""
                async for line in reply.content:
                    if line.startswith(b"data: [DONE]"):
                        await reply.read()
                        return self
                    if line.startswith(b"data: "):
                        if "error" in (event := orjson.loads(line[6:])):
                            break
                        self._add(event["choices"][0])
                self.error = f"{reply.status} {line.decode().strip()}"
        except aiohttp.ClientError as error:
            self.error = repr(error)
        return self

    def _add(self, choice: dict[str, Any]) -> None:
        tokens = choice.get("token_ids") or []
        self.tokens += tokens
        self.times += [time.perf_counter()] * len(tokens)
        self.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
        if scores := choice.get("logprobs"):
            self.logprobs += scores.get("token_logprobs") or [each["logprob"] for each in scores.get("content", [])]


def session(url: str, key: str | None = None) -> aiohttp.ClientSession:
    connector, headers = aiohttp.TCPConnector(limit=0), {"x-api-key": key} if key else {}
    return aiohttp.ClientSession(url, connector=connector, headers=headers, timeout=aiohttp.ClientTimeout())
