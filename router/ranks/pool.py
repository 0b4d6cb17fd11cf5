"""A pool: the ranks of a model that can hand off to each other."""

from collections import Counter
from dataclasses import dataclass, field

from adapter.abilities import Ability
from adapter.card import Card, TextCard
from adapter.payload import Payload
from adapter.roles import IMAGE_STAGES, TEXT_STAGES, Role, Stage
from router.ranks.state import RankState

PoolKey = tuple[str, str, str]


def pool_key(payload: Payload) -> PoolKey:
    return payload.fingerprint, payload.layout, payload.card_id


def capacity(rank: RankState) -> int:
    """The longest text, prompt and output together, that the rank could hold if it were empty."""
    payload = rank.payload
    return min(payload.max_input_token_num, payload.max_block_num * payload.block_size)


@dataclass(eq=False)
class Pool:
    """Ready ranks with the same weights and the same cache layout."""

    model: str
    key: PoolKey
    card: Card
    by_role: dict[Role, list[RankState]] = field(default_factory=lambda: {role: [] for role in Role})
    by_stage: dict[Stage, list[RankState]] = field(default_factory=dict)  # by their role, or as stand-ins
    by_host: dict[tuple[str, Role], list[RankState]] = field(default_factory=dict)
    versions: set[str] = field(default_factory=set)  # the names that its ranks give their weights
    max_tokens: int = 0  # the longest text that some route through it can hold
    processor: str = ""  # the one that most of its ranks with a tower have; only those ranks get pictures
    encoders: list[RankState] = field(default_factory=list)  # encode ranks, which may serve several pools

    def __len__(self) -> int:
        return sum(map(len, self.by_role.values()))

    @property
    def fingerprint(self) -> str:
        return self.key[0]

    @property
    def card_id(self) -> str:
        return self.key[2]

    @property
    def ranks(self) -> list[RankState]:
        return [rank for ranks in self.by_role.values() for rank in ranks]

    def add(self, rank: RankState) -> None:
        self.by_role[rank.payload.splitwise_role].append(rank)
        self.versions.add(rank.payload.version)
        self.by_host.setdefault((rank.payload.host, rank.payload.splitwise_role), []).append(rank)

    def assign_stages(self, stand_in_for: set[Role]) -> None:
        """Once it has all its ranks. If one of these text roles has no rank, the other role's ranks take its stage."""
        for stage in Stage:
            self.by_stage[stage] = self.by_role[stage.role] + self.by_role[Role.MIXED]
        if not isinstance(self.card, TextCard):
            return
        for stage, other in (TEXT_STAGES, TEXT_STAGES[::-1]):
            if not self.by_stage[stage] and {stage.role, Role.MIXED} & stand_in_for:
                self.by_stage[stage] = self.by_role[other.role]
        self.max_tokens = min(max(map(capacity, ranks)) for stage in TEXT_STAGES if (ranks := self.by_stage[stage]))

    def assign_pictures(self, encoders: list[RankState]) -> None:
        """Settles on a processor, and takes those of the encode ranks that have it and the pool's weights."""
        counts = Counter(sorted(rank.payload.processor for rank in self.ranks if rank.payload.processor))
        self.processor = max(counts, key=counts.__getitem__, default="")
        of_model = (rank for rank in encoders if rank.payload.model == self.model)
        wanted = self.fingerprint, self.processor
        self.encoders = [rank for rank in of_model if (rank.payload.fingerprint, rank.payload.processor) == wanted]

    def narrowed(self, abilities: tuple[Ability, ...], lora: str) -> "Pool":
        """Without the ranks that lack one of these abilities, or this adapter. Its stages are not yet assigned."""
        able = Pool(self.model, self.key, self.card, processor=self.processor, encoders=self.encoders)
        for rank in self.ranks:
            if Ability.PICTURES in abilities and rank.payload.processor != self.processor:
                continue
            if rank.payload.can(abilities) and (not lora or lora in rank.lora_digests):
                able.add(rank)
        return able

    def differences(self, other: "Pool") -> str:
        """For operators: why the two pools' ranks can't pair."""
        names = ("weights or quantization", "cache layout", "tokenizer or settings")
        pairs = zip(names, self.key, other.key, strict=True)
        return "; ".join(f"{name} ({ours} against {theirs})" for name, ours, theirs in pairs if ours != theirs)

    def serves(self, stages: tuple[Stage, ...]) -> bool:
        return all(map(self.by_stage.__getitem__, stages))

    @property
    def whole(self) -> bool:
        """Whether every stage of the model has a rank."""
        if not isinstance(self.card, TextCard):
            return self.serves(IMAGE_STAGES)
        return self.serves(TEXT_STAGES if self.card.generates else TEXT_STAGES[:1])
