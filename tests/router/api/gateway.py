"""A gateway whose ranks follow a script, behind the real app on a loopback socket."""

import asyncio
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

import msgspec
import uvloop
from aiohttp import web
from PIL import Image

from adapter.card import Card
from adapter.results import Embedding, Picture, Preview, Progress, PromptScores, Result, Score, Token, Video
from adapter.roles import Stage
from adapter.sockets import listen
from adapter.work import ImageWork, Work
from metrics.router import RouterMetrics
from node.diffusion.video_writer import VideoWriter
from router.api.access import Access
from router.api.app import make_app
from router.api.backend import BACKEND
from router.front_door.door import FrontDoor
from router.request import End, Model, Outcome, Refusal, Request
from router.settings import HttpSettings
from router.tenants.keyring import Keyring
from tests.router.api import cards

Script = Callable[[Request], Iterable[Result | End]]
PATIENCE = 60  # seconds; only a failing test waits this long


def saying(text: str | list[int]) -> Script:
    """Ranks that write this and then the end token, within what the work allows."""

    def script(request: Request) -> Iterable[Result | End]:
        work = request.work
        if isinstance(work, ImageWork):
            yield from video_results(request) if work.clip else image_results(request)
            return
        if work.embed:
            yield from (Embedding([3.0, 4.0, 12.0, float(len(work.prompt) - 1)]), End(Outcome.STOP))
            return
        if work.prompt_logprobs is not None:
            yield PromptScores([_score(id, work.prompt_logprobs) for id in work.prompt[1:]])
        output = [*(cards.ids(text, request.model.card) if isinstance(text, str) else text), cards.EOS]
        for id in output[: work.max_tokens]:
            yield Token(id, None if work.sampling.logprobs is None else _score(id, work.sampling.logprobs))
            if id in work.stop_tokens:
                yield End(Outcome.STOP)
                return
        yield End(Outcome.LENGTH)

    return script


def _score(id: int, count: int) -> Score:
    return Score(-0.5, [(id, -0.5), *((100 + place, float("-inf")) for place in range(count))][:count], 1)


def flat(work: ImageWork, shade: int) -> Picture:
    return Picture(work.width, work.height, bytes([shade]) * (3 * work.width * work.height))


def image_results(request: Request) -> Iterable[Result | End]:
    """An image's shade is its seed."""
    yield from (Preview(index, bytes([index])) for index in range(request.work.previews))
    yield from (flat(request.work, request.work.seed % 256), End(Outcome.STOP))


def film(work: ImageWork) -> Video:
    """A real MP4, whose frames get lighter from the shade of the seed."""
    with closing(VideoWriter(work.clip)) as writer:
        for index in range(work.clip.frames):
            writer.write(Image.new("RGB", (work.width, work.height), ((work.seed + 8 * index) % 256,) * 3))
        return writer.finish()


def video_results(request: Request) -> Iterable[Result | End]:
    yield from (Progress(Stage.DENOISE, 0.5), film(request.work), End(Outcome.STOP))


def silent(request: Request) -> list[Result | End]:
    return []


class ScriptedGateway:
    def __init__(self, served: dict[str, Card]) -> None:
        self.served = {name: Model(name, card, name, 512) for name, card in served.items()}
        self.images: dict[str, bytes] = {}
        self.reset()

    def reset(self) -> None:
        self.script: Script = saying("Hello there, world")
        self.weights = "original"  # their fingerprint
        self.refusal: Refusal | None = None
        self.requests: list[Request] = []
        self.arrivals: queue.Queue[Request] = queue.Queue()
        self.closes: queue.Queue[tuple[Request, Outcome]] = queue.Queue()
        self.live: set[Request] = set()
        self._delivering = False

    def models(self) -> dict[str, Model]:
        return self.served

    def version_of(self, model: Model, affinity: str | None) -> Model:
        return model

    def card_ids(self) -> set[str]:
        return {model.card_id for model in self.served.values()}

    def check_room(self, *request) -> None:
        if self.refusal:
            raise self.refusal

    def submit(self, requests: Sequence[Request]) -> None:
        assert not self._delivering
        self.check_room()
        for request in requests:
            # Whatever gets here must pass the checks that a rank's decoder makes.
            assert msgspec.msgpack.decode(msgspec.msgpack.encode(request.work), type=Work) == request.work
            msgspec.msgpack.encode((request.id, request.priority))
            self.live.add(request)
            self.requests.append(request)
            self.arrivals.put(request)
            asyncio.get_running_loop().call_soon(self._play, request, iter(self.script(request)))

    def _play(self, request: Request, results) -> None:
        if request in self.live and (result := next(results, None)):
            self.deliver(request, result)
            asyncio.get_running_loop().call_soon(self._play, request, results)

    def deliver(self, request: Request, *results: Result | End) -> None:
        for result in results:
            if request in self.live:
                if isinstance(result, End):
                    self.live.remove(request)
                request.route = {stage: f"{stage.role}-0" for stage in request.work.stages}
                request.cached_tokens, request.fingerprint = 1, request.fingerprint or self.weights
                self._delivering = True
                request.deliver(result)
                self._delivering = False

    def close(self, request: Request, outcome: Outcome) -> None:
        assert not self._delivering
        if request in self.live:
            self.live.remove(request)
            self.closes.put((request, outcome))

    async def store_image(self, request: Request, image: bytes) -> str:
        self.images[request.id] = image
        return request.id

    async def fetch_image(self, key: str) -> bytes | None:
        return self.images.get(key)


class Server:
    def __init__(
        self, served: dict[str, Card], *, api_key: str | None = None, keyring=None, keep_alive: float = 3600, **settings
    ) -> None:
        self.gateway = ScriptedGateway(served)
        self.metrics, settings = RouterMetrics(), HttpSettings(keep_alive=keep_alive, **settings)
        self.door = FrontDoor(settings, self.metrics.dropped_connections)
        keyring = keyring or Keyring([api_key] if api_key else [])
        app = make_app(self.gateway, Access(keyring, self.door, self.metrics.limited), settings)
        app.add_routes([web.get("/health", _fine), web.route("*", "/ranks", _fine)])
        self.backend = app[BACKEND]
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        self.wait(self.runner.setup())
        self._listener = listen("127.0.0.1", 0)
        self._accepting = self.on_loop(self.door.open, self._listener, self.runner.server)
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE)

    def on_loop(self, function, *args):
        async def call():
            return function(*args)

        return self.wait(call())

    def deliver(self, request: Request, *results: Result | End) -> None:
        self.on_loop(self.gateway.deliver, request, *results)

    def arrival(self) -> Request:
        return self.gateway.arrivals.get(timeout=PATIENCE)

    def closed(self) -> tuple[Request, Outcome]:
        return self.gateway.closes.get(timeout=PATIENCE)

    def close(self) -> None:
        self.on_loop(self._accepting.cancel)
        self.wait(self.runner.cleanup())
        self._listener.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _fine(request: web.Request) -> web.Response:
    return web.Response(text="fine")
