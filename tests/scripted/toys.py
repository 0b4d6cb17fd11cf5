"""Models that are cheap, but whose output goes wrong if any block, stage output or checkpoint is the wrong one."""

from msgspec.structs import replace

from adapter.cache_groups import CacheGroup, Keeps
from adapter.card import ImageCard, TextCard, VideoCard
from adapter.results import Picture, Preview, Score, Token, Video
from adapter.roles import Stage
from node.cache.task_cache import state_group, window_group
from node.diffusion.step import ImageResult
from node.text.speculation.policy import DepthPolicy
from node.text.step import Cutoff, Proposal, RowResult

VOCABULARY = 50
BLOCK_SIZE = 4
LONG = [token % 47 for token in range(100)]
OTHER = [token % 43 for token in range(5, 105)]
TEXT_CARD = TextCard(context_length=1024, vocab_size=VOCABULARY, tokenizer="toy")
IMAGE_CARD = ImageCard(width=64, height=64, steps=30, size_multiple=8, pixels_per_token=64)
VIDEO_CARD = replace(IMAGE_CARD, video=VideoCard(frames=17, fps=16, frame_step=4))
WINDOW = 10
CACHES = ["dense", "latent", "window", "windows and full", "state", "hybrid", "everything"]


def cache_groups(name, step_tokens):
    """A latent cache keeps what a full one does, in less room. Here it stands for blocks of several pages."""
    windows = [window_group(pages, size, BLOCK_SIZE, step_tokens) for pages, size in ((1, WINDOW), (2, WINDOW // 2))]
    none, one, two = (CacheGroup(Keeps.FULL, pages) for pages in range(3))
    return {
        "dense": (),
        "latent": (two,),
        "window": (none, windows[0]),
        "windows and full": (one, *windows),
        "state": (none, state_group(5)),
        "hybrid": (one, state_group(5)),
        "everything": (two, windows[1], state_group(3)),
    }[name]


def _key(token, position, weights):
    return hash((token, position, weights))


def _pick(keys, work, index):
    token = hash((*keys, work.sampling.seed, index)) % VOCABULARY
    return Token(token, None if work.sampling.logprobs is None else Score(-token / 10, []))


def text_reference(work, weights=0):
    keys = [_key(token, position, weights) for position, token in enumerate(work.prompt)]
    output = []
    while len(output) < work.max_tokens and not (output and output[-1].id in work.stop_tokens):
        output.append(_pick(keys, work, len(output)))
        keys.append(_key(output[-1].id, len(keys), weights))
    return output


class Reckless(DepthPolicy):
    """Verifies all that is proposed, whatever it costs."""

    def depth(self, rows):
        return self.max_depth

    def cutoff(self, rows):
        return Cutoff()

    def choose(self, proposals, rows, room, entries=1):
        counts = []
        for proposal in proposals:
            counts.append(max(min(len(proposal.tokens), room - sum(counts)), 0))
        return counts


POLICIES = {
    "off": lambda: None,
    "tuned": lambda: DepthPolicy(6),
    "reckless": lambda: Reckless(6),
    "reckless draft": lambda: Reckless(6, runs_model=True),
}


class Toy:
    chunk_bytes = 0

    def __init__(self, weights):
        self.weights = weights
        self.before_step = lambda step: None  # a test's chance to make it fail
        self.slowness = 1.0
        self.page_seconds = 0.0  # to pull one; the cluster sets it
        self.steps = []

    def run(self, step):
        self.steps.append(step)
        self.before_step(step)
        return [self._run_row(step, row) for row in step.rows]

    def copy_seconds(self, blocks):
        return self.page_seconds * blocks


class ToyText(Toy):
    """A full group holds a key for each token. A window's slot and a state's page each hold all the keys up to there.

    If any two of them disagree, the token is wrong. Most masks of the grammar "slow" are late. It proposes the
    right token with the chance `accuracy`. With `scribbles`, that fills the slots ahead, as a draft model would.
    """

    def __init__(self, weights, pages, groups=()):
        super().__init__(weights)
        self.memory = [[None] * BLOCK_SIZE for _ in range(pages)]
        attention = [group for group in groups if group.keeps is not Keeps.STATE]
        self._windows = [group.window for group in attention for _ in range(group.pages)] if groups else [0]
        self._sampled = {}
        self._late = {}
        self.accuracy, self.scribbles = 0.75, False
        self.token_seconds, self.draft_seconds = 0.001, 0.0  # the second is for each token of depth

    def seconds(self, step):
        tokens, depth = sum(row.count for row in step.rows), sum(row.depth for row in step.rows)
        return self.slowness * (0.01 + self.token_seconds * tokens) + self.draft_seconds * depth

    def _run_row(self, step, row):
        if row.samples_only:
            return RowResult(self._late.pop(row.task))
        if not row.tokens and row.task not in self._sampled:
            return RowResult(error="the step before this one failed")
        keys = self._read(row)
        for position, token in enumerate(row.tokens or [self._sampled[row.task]], row.start):
            keys += (_key(token, position, self.weights),)
            for table, window in zip(row.tables, self._windows, strict=True):
                self.memory[table[position // BLOCK_SIZE]][position % BLOCK_SIZE] = keys if window else keys[-1]
            for state in row.states:
                for index, page in enumerate(state.pages if state.position == position + 1 else ()):
                    self.memory[page] = [(index, keys)] * BLOCK_SIZE
        if not row.last:
            return RowResult()
        accepted = []
        for end in range(row.start + row.count - row.proposed, row.start + row.count + 1):
            kept = keys[: len(keys) - (row.start + row.count - end)]
            token = _pick(kept, row.work, end - len(row.work.prompt))
            self._sampled[row.task] = token.id
            if row.work.sampling.grammar == "slow" and token.id % 3:
                self._late[row.task] = token
                return RowResult(late=True, accepted=accepted)
            if len(accepted) == row.proposed or token.id != row.tokens[end - row.start]:
                break
            accepted.append(token)
        proposal = self._propose(row, kept, end, token) if row.depth else None
        return RowResult(token, accepted=accepted, proposal=proposal, propose_seconds=self.draft_seconds * row.depth)

    def _propose(self, row, keys, end, token):
        for position in range(end, row.start + row.count + row.depth) if self.scribbles else ():
            for table in row.tables:
                self.memory[table[position // BLOCK_SIZE]][position % BLOCK_SIZE] = "draft"
        tokens = []
        for position in range(end, end + row.depth):
            keys += (_key(token.id, position, self.weights),)
            token = _pick(keys, row.work, position + 1 - len(row.work.prompt))
            tokens.append((token.id + (hash(keys) % 100 >= 100 * self.accuracy)) % VOCABULARY)
        return Proposal(tokens, [0.75] * len(tokens))

    def _read(self, row):
        """The keys of the tokens before the row."""
        if not row.start:
            return ()
        found = set()
        for table, window in zip(row.tables, self._windows, strict=True):
            seen = range(max(row.start + 1 - window, 0) if window else 0, row.start)
            slots = [self.memory[table[at // BLOCK_SIZE]][at % BLOCK_SIZE] for at in seen]
            keys = slots[-1] if window else tuple(slots)
            agree = isinstance(keys, tuple) and (not window or slots == [keys[: at + 1] for at in seen])
            found.add(keys if agree else None)
        for index, page in enumerate(row.states[0].pages if row.states else ()):
            held = self.memory[page][0]
            found.add(held[1] if isinstance(held, tuple) and held[0] == index else None)
        return found.pop() if len(found) == 1 and None not in found else ("garbage",)

    def read(self, page):
        return list(self.memory[page])

    def write(self, page, data):
        self.memory[page] = list(data)

    def copy(self, source, blocks, into):
        for theirs, ours in zip(blocks, into, strict=True):
            self.memory[ours] = list(source.memory[theirs])


def _embed(work):
    return sum(work.prompt.encode())


def image_reference(work, weights=0):
    latents = work.seed
    for index in range(work.steps):
        latents = hash((latents, _embed(work), index, weights))
    pixels = b"%d" % latents
    return Video(work.frames, pixels, b"", b"") if work.clip else Picture(work.width, work.height, pixels)


class ToyImage(Toy):
    def __init__(self, weights):
        super().__init__(weights)
        self._states = {}
        self._decoded = {}  # the pieces of each video so far
        self.checkpoint_bytes = 0

    def seconds(self, step):
        return self.slowness * (0.02 + sum(row.work.width * row.work.height for row in step.rows) / 1e6)

    def _run_row(self, step, row):
        work = row.work
        if step.stage is Stage.VAE_ENCODE:
            return ImageResult(stage_output=b"")
        if step.stage is Stage.ENCODE:
            return ImageResult(stage_output=b"%d" % _embed(work))
        if step.stage is Stage.VAE and work.clip:
            done = self._decoded[row.task] = self._decoded.get(row.task, 0) + 1
            left = work.frames // 4 + 1 - done
            return ImageResult(
                video=None if left else Video(work.frames, row.stage_output, b"", b""), done=done, left=left
            )
        if step.stage is Stage.VAE:
            return ImageResult(picture=Picture(work.width, work.height, row.stage_output))
        start = tuple(map(int, work.checkpoint.split())) if work.checkpoint else (0, work.seed)
        done, latents = self._states.get(row.task, start)
        done, latents = self._states[row.task] = done + 1, hash((latents, int(row.stage_output), done, self.weights))
        if done == work.steps:
            return ImageResult(stage_output=b"%d" % latents, done=done)
        previews = [work.steps * (index + 1) // (work.previews + 1) for index in range(work.previews)]
        return ImageResult(
            done=done,
            left=work.steps - done,
            checkpoint=(b"%d %d" % (done, latents)).ljust(self.checkpoint_bytes) if row.save else None,
            preview=Preview(previews.index(done), b"") if done in previews else None,
        )
