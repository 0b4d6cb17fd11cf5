"""Encode, prefill and decode. A toy's slot takes its value from its picture's embeddings, so a wrong one shows."""

import random

import pytest
from msgspec import structs

from adapter.handoff import Chunk
from adapter.hashes import PrefixHashes
from adapter.messages import Submit
from adapter.payload import Payload
from adapter.roles import Role, Stage
from adapter.vision import PromptPicture
from adapter.work import TextWork
from baton.virtual.rank import HANDOFF_PORT, VirtualRank
from node.scheduling.task import Phase
from node.text.step import RowResult
from node.text.vision.encode_scheduler import EncodeScheduler
from node.text.vision_scheduler import VisionScheduler
from router.request import Outcome
from tests.scripted import toys
from tests.scripted.runtime import Cluster, scripted

SLOT, LENGTH, SECONDS = 49, 12, 0.5  # of a picture


def embed(file):
    return bytes((file[0] + 7 * index) % 256 for index in range(LENGTH))


class ToyVision(toys.ToyText):
    @property
    def encoded(self):
        return [row.encodes.file for step in self.steps for row in step.rows if row.encodes]

    def seconds(self, step):
        return SECONDS if step.rows[0].encodes else super().seconds(step)

    def _run_row(self, step, row):
        if row.encodes:
            values = embed(row.encodes.file)
            return RowResult(embeddings=[values[:5], values[5:]])
        tokens = list(row.tokens)
        for picture, pieces in row.pictures:
            for at in range(max(picture.start, row.start), min(picture.end, row.start + row.count)):
                tokens[at - row.start] = 100 + b"".join(pieces)[at - picture.start]
        return super()._run_row(step, structs.replace(row, tokens=tokens))


def add(cluster, role, *, processor="toy", cache_bytes=1000, bidirectional=False, depth=1, replicas=1):
    name = f"{role}-{len(cluster.ranks)}"
    names = dict.fromkeys(["rank_id", "boot_id"], name) | dict.fromkeys(["model", "card_id"], "text")
    identity = Payload(
        splitwise_role=Role(role), block_size=toys.BLOCK_SIZE, max_block_num=256, max_input_token_num=1024,
        fingerprint="weights-0", layout="toy", block_bytes=64, handoff_port=HANDOFF_PORT, processor=processor, **names,
        replicas=replicas,
    )  # fmt: skip
    speeds = {Stage.PREFILL: 1000.0, Stage.DECODE: 100.0, Stage.ENCODE: LENGTH / SECONDS}
    if role == "encode":
        scheduler = EncodeScheduler(identity, 8, speeds[Stage.ENCODE], cache_bytes)
    else:
        scheduler = VisionScheduler(identity, 8, speeds, 16, cache_bytes=cache_bytes, bidirectional=bidirectional)
    device = ToyVision(0, 256 * replicas)
    rank = cluster.ranks[name] = VirtualRank(cluster.world, scheduler, toys.TEXT_CARD, device, depth)
    rank.id, rank.device.page_seconds = name, 0.002
    cluster.router.add(rank.address)
    return rank


def start(cluster, *roles, split="always", policy="predicted", **options):
    cluster.add_router(split=split, policy=policy)
    ranks = [add(cluster, role, **options) for role in roles]
    yield cluster.sleep(0.5)
    return ranks


def ask(cluster, *parts, max_tokens=10, **fields):
    """Each part is a list of tokens, or a picture's file."""
    prompt, seen, pictures = [], [], []
    for part in parts:
        if isinstance(part, bytes):
            pictures.append(PromptPicture(part * 32, len(prompt), len(prompt) + LENGTH, (8, 8), file=part))
        prompt += [SLOT] * LENGTH if isinstance(part, bytes) else part
        seen += [100 + value for value in embed(part)] if isinstance(part, bytes) else part
    client = cluster.submit_work(TextWork(prompt, max_tokens, pictures=pictures, **fields))
    client.expected = lambda: toys.text_reference(TextWork(seen, max_tokens))
    return client


@pytest.mark.parametrize("policy", ["predicted", "round-robin", "least-loaded"])
@scripted
def test_pictures_pass_from_encode_to_prefill_and_only_their_places_to_decode(cluster, policy):
    encode, prefill, decode = yield from start(cluster, "encode", "prefill", "decode", policy=policy)
    order = cluster._trap("watch", Submit, receiver=decode)
    client = ask(cluster, [1, 2], b"a", [3], b"b", [4], b"a", toys.LONG)
    yield cluster.done()
    assert client.right and list(client.request.route.values()) == [encode.id, prefill.id, decode.id]
    assert (encode.device.encoded, prefill.device.encoded) == ([b"a", b"b"], [])
    assert [picture.file for picture in order.message.work.pictures] == [b""] * 3


@scripted
def test_a_picture_in_a_prefix_that_any_replica_has_is_not_encoded_again(cluster):
    [rank] = yield from start(cluster, "mixed", replicas=2, cache_bytes=0)
    for ending in ([], [3]):
        clients = [ask(cluster, [1] * 5, file, [2] * 8 + ending, max_tokens=100) for file in (b"a", b"b")]
        yield cluster.done()
        assert all(client.right for client in clients)
    assert [client.request.cached_tokens for client in clients] == [24, 24]
    assert rank.device.encoded == [b"a", b"b"]


@scripted
def test_a_picture_is_encoded_once_and_its_prefix_hits_but_not_another_pictures(cluster):
    [rank] = yield from start(cluster, "mixed")
    firsts = [ask(cluster, [1] * 5, b"a", [2] * 8) for _ in range(3)]
    yield cluster.done()
    later = [ask(cluster, [1] * 5, b"a", [2, 2, 2, 3]), ask(cluster, [7], b"a", [2]), ask(cluster, [1] * 5, b"b", [2])]
    yield cluster.done()
    assert all(client.right for client in firsts + later)
    assert [client.request.cached_tokens for client in later] == [20, 0, 4]
    assert rank.device.encoded == [b"a", b"b"]
    salted = ask(cluster, [7], b"a", [2], cache_salt="another tenant")
    yield cluster.done()
    assert salted.right and rank.device.encoded == [b"a", b"b", b"a"]


def test_a_prefix_with_a_picture_has_one_name_whatever_the_stride():
    pictures = [PromptPicture(b"a", 4, 9, (1, 1)), PromptPicture(b"b", 15, 20, (1, 1))]
    short, long = PrefixHashes("", 4, pictures), PrefixHashes("", 16, pictures).extend(toys.LONG)
    short.extend(toys.LONG[:7])
    assert short.extend(toys.LONG)[3::4] == long
    assert short.digests[0] == PrefixHashes("", 4).extend(toys.LONG)[0]


@scripted
def test_a_rank_that_has_a_picture_needs_no_encode_rank(cluster):
    encode, _ = yield from start(cluster, "encode", "mixed")
    together = [ask(cluster, toys.LONG, b"a", [1]) for _ in range(3)]
    yield cluster.done()
    later = ask(cluster, [5], b"a", [1])
    yield cluster.done()
    assert all(client.right and client.request.route[Stage.ENCODE] == encode.id for client in together)
    assert later.right and Stage.ENCODE not in later.request.route and encode.device.encoded == [b"a"]


@scripted
def test_split_auto_spares_streams_and_otherwise_uses_both_towers(cluster):
    encode, mixed = yield from start(cluster, "encode", "mixed", split="auto")
    stream = cluster.submit([1, 2, 3], 300)
    yield cluster.tokens(stream, 5)
    yield cluster.done(*[ask(cluster, bytes([number]), [1], max_tokens=1) for number in range(5)])
    assert not stream.end and not mixed.device.encoded
    yield cluster.done()
    burst = [ask(cluster, bytes([number]), [1], max_tokens=1) for number in range(10, 16)]
    yield cluster.done()
    assert all(client.right for client in burst) and (len(encode.device.encoded), len(mixed.device.encoded)) == (8, 3)


@pytest.mark.parametrize("phase", [Phase.RUNNING, Phase.HOLDING])
@scripted
def test_a_request_outlives_the_only_encode_rank(cluster, phase):
    encode, prefill, _ = yield from start(cluster, "encode", "prefill", "decode")
    client = ask(cluster, b"a", [1], b"b", [2])
    yield cluster.phase(encode, client, phase)
    encode.kill()
    yield cluster.done()
    assert client.right and prefill.device.encoded == [b"a", b"b"]


@scripted
def test_a_lost_piece_of_embeddings_is_never_half_used(cluster):
    _, mixed = yield from start(cluster, "encode", "mixed")
    cluster.hold_next(Chunk, lambda chunk: chunk.start == 1)
    client = ask(cluster, b"a", [1])
    yield cluster.done()
    assert client.right and cluster.retries("handoff") == 1 and mixed.device.encoded == [b"a"]


@scripted
def test_pictures_go_only_to_ranks_with_the_models_processor(cluster):
    able = yield from start(cluster, "mixed", "mixed")
    others = [cluster.add_rank("mixed"), add(cluster, "mixed", processor="x"), add(cluster, "encode", processor="x")]
    yield cluster.sleep(0.5)
    clients = [ask(cluster, bytes([number]), [1]) for number in range(8)]
    yield cluster.done()
    assert all(client.right for client in clients) and all(rank.device.encoded for rank in able)
    assert not any(rank.device.steps for rank in others)
    assert "processor's settings differ" in cluster.router.dispatcher.registry.notes[cluster.rank_state(others[2])]


@scripted
def test_no_chunk_ends_inside_a_picture_that_attends_both_ways(cluster):
    [rank] = yield from start(cluster, "mixed", bidirectional=True)
    clients = [ask(cluster, [2] * before, b"a", [1], b"b", [3]) for before in (1, 9, 15, 30)]
    too_long = cluster.submit_work(TextWork([SLOT] * 20, 1, pictures=[PromptPicture(b"c", 0, 17, (8, 8), file=b"c")]))
    yield cluster.done()
    assert all(client.right for client in clients)
    rows = [row for step in rank.device.steps for row in step.rows]
    assert all(picture.end <= row.start + row.count for row in rows for picture, _ in row.pictures)
    assert too_long.end.outcome is Outcome.INVALID and "--max-batch-tokens is 16" in too_long.end.message


@pytest.mark.parametrize("seed", range(12))
def test_answers_stay_right_through_kills_and_cancels(seed):
    def script(cluster, rng):
        options = {"cache_bytes": rng.choice([0, 30, 1000]), "depth": rng.choice([1, 2])}
        options["bidirectional"] = rng.random() < 0.5
        roles = "encode", "encode", "prefill", "decode", "mixed"
        ranks = yield from start(cluster, *roles, split=rng.choice(["auto", "always"]), **options)
        for _ in range(14):
            parts = [rng.choice([toys.LONG, [1], toys.OTHER[:9], b"a", b"b", b"c", b"d"]) for _ in range(4)]
            client = ask(cluster, *parts, [2], max_tokens=rng.choice([1, 20]))
            yield cluster.sleep(rng.random() / 2)
            if rng.random() < 0.15:
                client.cancel()
            elif rng.random() < 0.15:
                ranks[place := rng.randrange(len(ranks))].kill()
                ranks[place] = add(cluster, roles[place], **options)
        yield cluster.done()
        assert all(client.right or client.end.outcome is Outcome.CANCELLED for client in cluster.clients)

    cluster = Cluster(seed)
    cluster.run(script(cluster, random.Random(seed)))
