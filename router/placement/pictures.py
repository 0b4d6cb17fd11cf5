"""Chooses where a prompt's pictures are encoded: on the rank that prefills, or on an encode rank before it."""

from typing import NamedTuple

from adapter.hashes import hint, picture_key
from adapter.roles import Stage
from adapter.vision import PromptPicture, tokens_of
from adapter.work import TextWork
from router.placement.route import Hop, Placer
from router.placement.text_costs import (
    ARRIVING_STREAMS,
    COMPUTE_WEIGHT,
    HANDOFF_SECONDS,
    MISSED_GAP_WEIGHT,
    encode_wait,
)
from router.ranks.pool import Pool
from router.ranks.state import RankState, Reservation

ENCODE = Stage.ENCODE


class Encoding(NamedTuple):
    cost: float  # in predicted seconds
    rank: RankState
    pictures: list[PromptPicture]  # those that the prefill rank lacks


class PicturePlacement:
    """For one request and one pool. A rank that has a picture's embeddings says so among the hints of its prefixes."""

    def __init__(self, placer: Placer, pool: Pool, work: TextWork) -> None:
        self._placer, self._encoders = placer, pool.encoders
        self._pictures = work.pictures
        self._hints = {picture.digest: hint(picture_key(work.cache_salt, picture)) for picture in work.pictures}

    def choose(self, rank: RankState, cached: int, *, alone: bool = False) -> Encoding:
        """For prefill on this rank, after `cached` tokens. It is `alone` if its one source is taken, by a prefix."""
        lacking = self._lacking(rank, [picture for picture in self._pictures if picture.end > cached])
        if not lacking:
            return Encoding(0.0, rank, [])
        seconds, settings = tokens_of(lacking) / rank.payload.speeds[ENCODE], self._placer.settings
        # Unlike a prompt, a picture can't be cut into short steps, so streams wait for all of it.
        stall = rank.decoding * (MISSED_GAP_WEIGHT if seconds > settings.gap_target else 1) + ARRIVING_STREAMS
        here = Encoding((COMPUTE_WEIGHT + stall) * seconds, rank, lacking)
        encoders = [] if alone else [each for each in self._encoders if not self._placer.penalty(each, rank)]
        if not encoders:
            return here
        if settings.policy != "predicted":
            return self._on(self._placer.baseline(encoders, ENCODE), lacking, rank)
        there = min((self._on(encoder, lacking, rank) for encoder in encoders), key=lambda each: each.cost)
        return there if settings.split == "always" or there.cost <= here.cost else here

    def before(self, hop: Hop, encoding: Encoding) -> list[Hop]:
        """The hop that must come before this one, which prefills, if any. Otherwise it gets the work itself."""
        fresh = self._lacking(encoding.rank, encoding.pictures)
        hints, work = [self._hints[picture.digest] for picture in encoding.pictures], {ENCODE: tokens_of(fresh)}
        if encoding.rank is hop.rank:
            hop.hints, hop.reservation.work = hop.hints + hints, hop.reservation.work | work
            return []
        hop.max_backlog = None  # by the time it gets the task, its backlog is another
        # An encode rank queues what it is sent. The room that is reserved for prefill bounds that.
        return [Hop(encoding.rank, (ENCODE,), Reservation(work=work), hints=hints, pictures=encoding.pictures)]

    def _on(self, encoder: RankState, pictures: list[PromptPicture], receiver: RankState) -> Encoding:
        seconds = tokens_of(self._lacking(encoder, pictures)) / encoder.payload.speeds[ENCODE]
        wait = max(encode_wait(encoder) - encode_wait(receiver), 0)  # prefill's cost has the receiver's own
        return Encoding(wait + COMPUTE_WEIGHT * seconds + HANDOFF_SECONDS, encoder, pictures)

    def _lacking(self, rank: RankState, pictures: list[PromptPicture]) -> list[PromptPicture]:
        """Each once, and without those that the rank has, or is about to encode."""
        by_hint = {self._hints[picture.digest]: picture for picture in pictures}
        return [picture for name, picture in by_hint.items() if name not in rank.hints and name not in rank.expected]
