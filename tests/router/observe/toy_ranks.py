"""Toy models behind real control sockets, on a thread. A real router serves them, and no torch is loaded."""

import asyncio
import threading
from contextlib import closing, contextmanager

import uvloop
from msgspec import structs
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from adapter.card import TextCard, VideoCard
from adapter.results import Picture, Preview
from node.diffusion.video_writer import VideoWriter
from tests.processes import PATIENCE, Baton
from tests.real_world import RealWorld
from tests.scripted import toys
from tests.scripted.runtime import Cluster

_WORDS = Tokenizer(models.WordLevel({f"w{token}": token for token in range(toys.VOCABULARY)}, unk_token="w0"))
_WORDS.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
CHAT = TextCard(1024, toys.VOCABULARY, _WORDS.to_str(), TEMPLATE)  # with no stop token, every answer is cut off
PAINTER = structs.replace(toys.IMAGE_CARD, steps=8, options=["previews", "image"])
FILMER = structs.replace(PAINTER, options=["image"], video=VideoCard(frames=5, fps=8, frame_step=4))


class Painter(toys.ToyImage):
    """Its pictures have pixels, and its videos are a still of the picture that they start from."""

    def _run_row(self, step, row):
        result, work = super()._run_row(step, row), row.work
        if result.preview:
            result.preview = Preview(result.preview.index, b"0")
        pixels = work.image or b"\x40\x90\xc0" * work.width * work.height
        if result.picture:
            result.picture = Picture(work.width, work.height, pixels)
        if result.video:
            with closing(VideoWriter(work.clip)) as writer:
                for _ in range(work.clip.frames):
                    writer.write(Image.frombytes("RGB", (work.width, work.height), pixels))
                result.video = writer.finish()
        return result


class ToyRanks:
    def __init__(self):
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._cluster, self.addresses = Cluster(), {}
        self._world = self._cluster.world = self._on_loop(RealWorld)

    def _on_loop(self, function, *args):
        async def call():
            return function(*args)

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(PATIENCE)

    def add(self, model, card, *roles, **options):
        def start(role):
            kind = "text" if isinstance(card, TextCard) else "image"
            rank = self._cluster.add_rank(role, model=kind, name=f"toy-{len(self.addresses)}", blocks=256, **options)
            names = {"model": model, "card_id": str(id(card)), "host": "vm", "handoff_host": rank.id}
            rank.scheduler.identity = structs.replace(rank.scheduler.identity, **names)
            rank._card = card
            rank.device = rank.device if kind == "text" else Painter(0)
            self.addresses[rank] = self._world.listen(rank)
            return rank

        return [self._on_loop(start, role) for role in roles]

    def router(self, ranks, *flags, port=0):
        """A rank that is held does not time out."""
        listed = ",".join(self.addresses[rank] for rank in ranks)
        return Baton("router", "--port", port, "--rank", listed, "--split", "always", "--rank-timeout", 600, *flags)

    @contextmanager
    def holding(self, *ranks, after):
        """Each rank stands still once it has run so many more steps. Gives a list of those that do."""
        held = []

        def hold(rank):
            last = len(rank.device.steps) + after
            rank.device.before_step = lambda _: len(rank.device.steps) == last and (rank.freeze(), held.append(rank))

        for rank in ranks:
            self._on_loop(hold, rank)
        try:
            yield held
        finally:
            for rank in ranks:
                rank.device.before_step = lambda _: None
                self._on_loop(rank.thaw)

    def kill(self, rank):
        self._on_loop(self._world.kill, rank)

    def close(self):
        for rank in [rank for rank in self.addresses if rank.alive]:
            self.kill(rank)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._world.context.term()
