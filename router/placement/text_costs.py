"""What each part of a text request's route costs: the seconds that it adds to this request, and to the others."""

import math
from collections.abc import Iterable

from adapter.messages import MAX_STEP_SECONDS
from adapter.roles import TEXT_STAGES, Role, Stage
from adapter.work import TextWork
from router.placement.route import Placer
from router.ranks.state import RankState

PREFILL, DECODE = TEXT_STAGES
COMPUTE_WEIGHT = 3  # a second of the request's own prefill costs this much, since it delays later requests too
EXPECTED_OUTPUT = 256  # tokens, unless the request asks for fewer
HANDOFF_SECONDS = 0.003  # a handoff's round trips
GAP_MARGIN = 0.8  # steps aim at this share of the gap target, since one may run longer than predicted
MISSED_GAP_WEIGHT = 5  # a handoff that will miss the gap target costs this many times that target
MIN_PREFILL_SHARE = 0.05  # of a step, however busy its rank is with decoding
MAX_PREFILL_LOAD = 0.9  # a rank that was busier with prompts than this is not expected to stay so
DEFAULT_STEP_TOKENS = 512  # of an older rank, which doesn't say
# These two keep ranks to their roles until leaving them clearly pays.
ARRIVING_STREAMS = 0.25  # a prompt on a decode rank stalls this many streams beyond those that are there
PRESUMED_LOAD = 0.5  # a prefill rank is taken to be at least this busy with prompts, while requests are being split


def token_gap(rank: RankState) -> float:
    """The time between this rank's steps, if it decodes one more request. Speculation gives a step several tokens."""
    speeds = rank.payload.speeds
    return 1 / speeds[DECODE] + (rank.decoding + 1) / speeds[PREFILL]


def encode_wait(rank: RankState) -> float:
    """For the pictures that it has still to encode."""
    return rank.backlog(Stage.ENCODE) / rank.payload.speeds.get(Stage.ENCODE, math.inf)


def kv_bytes(tokens: int, rank: RankState) -> int:
    return rank.payload.pages_for(tokens) * rank.payload.block_bytes


class TextCosts:
    """For one request."""

    def __init__(self, placer: Placer, work: TextWork, split_share: float) -> None:
        self._links, self._settings, self._split_share = placer.links, placer.settings, split_share
        self._expected_output = min(work.max_tokens - len(work.output), EXPECTED_OUTPUT)
        self._step_target = GAP_MARGIN * placer.settings.gap_target
        self.idle_prefill_speed = math.inf  # of the fastest prefill rank with no work, if there is one
        self._speeds: dict[RankState, float] = {}
        self._best_speedups: dict[str, float] = {}  # by proposer

    def compare_speedups(self, ranks: Iterable[RankState]) -> None:
        """Takes the ranks that could decode the request."""
        for payload in (rank.payload for rank in ranks if rank.payload.speculation):
            best = self._best_speedups.get(payload.speculation, 1.0)
            self._best_speedups[payload.speculation] = max(best, payload.speedup)

    def _speedup(self, rank: RankState) -> float:
        """An idle rank's own figure is from its last load, if any. It would do as well as others with its proposer."""
        own = rank.payload.speedup
        return own if rank.decoding else self._best_speedups.get(rank.payload.speculation, own)

    def _speed(self, rank: RankState) -> float:
        """Beside requests that decode, prefill gets only the part of each step that the gap target leaves over."""
        if rank not in self._speeds:
            paced = rank.decoding and rank.payload.splitwise_role is not Role.MIXED
            share = max(1 - token_gap(rank) / self._step_target, MIN_PREFILL_SHARE) if paced else 1.0
            self._speeds[rank] = rank.payload.speeds[PREFILL] * share
        return self._speeds[rank]

    def wait(self, rank: RankState) -> float:
        """For the prompts that are ahead, and their pictures."""
        return rank.backlog(PREFILL) / self._speed(rank) + encode_wait(rank)

    def queueing(self, rank: RankState) -> float:
        """Past the first-token target a wait counts for more and more, so that a burst is spread evenly by its work."""
        wait = self.wait(rank)
        return wait * max(wait / self._settings.first_token_target, 1) ** 2

    def step_limit(self, rank: RankState, waited: float) -> float:
        """How long a step with this prompt may keep streams waiting.

        Short steps cost throughput. So a rank that is too far behind for the first-token target lets the gap target
        slip in proportion, and catches up sooner.
        """
        lateness = (waited + self.wait(rank)) / self._settings.first_token_target
        return min(self._step_target * max(lateness, 1), MAX_STEP_SECONDS)

    def prefill(self, tokens: int, rank: RankState) -> float:
        """Later prompts wait for these tokens too, and so does every stream on the rank."""
        speed = rank.payload.speeds[PREFILL]
        cost = tokens / self._speed(rank) + (COMPUTE_WEIGHT - 1) * tokens / speed + self.stall(tokens, rank)
        # Don't slow streams because an idle prefill rank once seemed slow. Only work would correct that figure.
        has_streams = rank.decoding and rank.payload.splitwise_role is Role.DECODE
        return cost * max(speed / self.idle_prefill_speed, 1) if has_streams else cost

    def stall(self, tokens: int, rank: RankState) -> float:
        streams = rank.decoding + ARRIVING_STREAMS * (rank.payload.splitwise_role is Role.DECODE)
        return streams * tokens / rank.payload.speeds[PREFILL]

    def decode(self, rank: RankState) -> float:
        """Each token lengthens a step for the other streams, and steps get only the time that prompts leave."""
        payload = rank.payload
        presumed = PRESUMED_LOAD * self._split_share * (payload.splitwise_role is Role.PREFILL)
        load = min(max(payload.prefill_load, presumed), MAX_PREFILL_LOAD)
        token_seconds = (token_gap(rank) + rank.decoding / payload.speeds[PREFILL]) / self._speedup(rank)
        return self._expected_output * token_seconds / (1 - load)

    def prefix_pull(self, tokens: int, sender: RankState, receiver: RankState) -> float:
        """Prefill can't begin until the prefix has come, so this overlaps with nothing but the receiver's queue."""
        link = self._links.speed(sender, receiver)
        queue = max(receiver.pull_backlog / link - self.wait(receiver), 0)
        return queue + HANDOFF_SECONDS + 2 * kv_bytes(tokens, receiver) / link  # later pulls wait for the link too

    def handoff(self, computed: int, moved: int, sender: RankState, receiver: RankState) -> float:
        """The pause after the first token, and the time on a link that later handoffs need too."""
        link, speed = self._links.speed(sender, receiver), self._speed(sender)
        step_tokens = sender.payload.step_tokens or DEFAULT_STEP_TOKENS
        own = kv_bytes(moved, receiver) / link
        with_queue = own + receiver.pull_backlog / link
        pause = HANDOFF_SECONDS + max(
            min(with_queue, kv_bytes(step_tokens, receiver) / link),  # the last step's KV overlaps with nothing
            own - max(computed - step_tokens, 0) / speed,  # the link is slower than prefill
            with_queue - self.wait(sender) - computed / speed,  # earlier handoffs keep the link busy
        )
        gap = token_gap(receiver)
        misses_target = pause > max(self._step_target - gap, gap)  # where steps are that slow, a short pause is no harm
        return pause + own + misses_target * MISSED_GAP_WEIGHT * self._settings.gap_target
