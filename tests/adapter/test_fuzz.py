"""Random bytes for the decoders, and well-typed nonsense for a real rank. The seeds are fixed."""

import contextlib
import itertools

import msgpack
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import structs

from adapter.handoff import Answer, Ask, Hello, Pull, Release
from adapter.messages import Cancel, Claim, Command, Continue, Dispatch, GetPayload, Reply, Source, Submit
from adapter.payload import Segment
from adapter.roles import TEXT_STAGES, Stage
from adapter.wire import BadMessage, Decoder, encode, task_id_of
from adapter.work import ImageWork, Sampling, TextWork
from tests.adapter.poller import Poller, handoff_address
from tests.system.calls import stream


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


KEY = b"k" * 16
DECODERS = [Decoder(kind) for kind in (Command, Reply, Ask | Hello, Answer)]
small = st.integers(0, 40)
counts = st.one_of(small, small, st.sampled_from([258, 259, 511, 512, 513, 2**31 - 1]))
tokens = st.one_of(st.lists(small, min_size=1, max_size=70), st.lists(counts, min_size=1, max_size=4))
floats = st.one_of(st.floats(0, 2), st.floats())
tasks = st.sampled_from("abc")


def some_of(kind, required, **optional):
    return st.fixed_dictionaries(required, optional=optional).map(lambda fields: kind(**fields))


samplings = some_of(
    Sampling,
    {},
    **dict.fromkeys(("temperature", "top_p", "min_p", "presence_penalty", "repetition_penalty"), floats),
    **dict.fromkeys(("top_k", "min_tokens", "logprobs"), counts),
    seed=st.integers(0, 2**64 - 1),
    logit_bias=st.dictionaries(counts, floats, max_size=2),
    grammar=st.sampled_from(["", "{", 'start: "ab"', "start: /[0-9]+/"]),
)
texts = some_of(
    TextWork,
    {"prompt": tokens, "max_tokens": counts.filter(bool)},
    output=tokens,
    stop_tokens=tokens,
    sampling=samplings,
    cache_salt=st.text(max_size=3),
    prompt_logprobs=counts,
    embed=st.booleans(),
)
stages = st.one_of(
    st.sampled_from([TEXT_STAGES, TEXT_STAGES[:1], TEXT_STAGES[1:], ()]),
    st.sampled_from([TEXT_STAGES, TEXT_STAGES[::-1], (Stage.DENOISE,)]),
)


def orders(sources):
    works = st.one_of(texts, texts, texts, st.just(ImageWork("a", 8, 8, 1, 0)))
    required = {"task": tasks, "request_id": st.just("r"), "work": works, "stages": stages, "key": st.just(KEY)}
    submits = some_of(
        Submit,
        required,
        source=sources,
        hands_off=st.booleans(),
        cached=counts,
        max_step_seconds=st.floats(1e-300, 3600),
    )
    return st.one_of(submits, st.builds(Continue, tasks, counts), st.builds(Cancel, tasks), submits.map(lambda x: x))


def decode_everywhere(frame):
    for decode in DECODERS:
        with contextlib.suppress(BadMessage):
            encode(decode(frame))
    encode(Reply(task_id_of(frame), error="bad"))


scalars = st.one_of(st.none(), st.integers(-(2**63), 2**64 - 1), st.floats(), st.text(max_size=8), st.binary())
keys = st.sampled_from(["task_id", "cmd", "type", "claim", "orders", "report", "events", "leg", "result", "card"])
words = st.sampled_from(["get_payload", "dispatch", "connect_rdma", "Pull", "Chunk", "Submit", "Output", "text"])
trees = st.recursive(scalars | words, lambda tree: st.lists(tree, max_size=4) | st.dictionaries(keys, tree, max_size=5))


@seeded(150)
@given(st.binary() | trees.map(msgpack.packb))
def test_any_frame_is_a_message_or_a_bad_message(frame):
    decode_everywhere(frame)


@seeded(100)
@given(st.lists(orders(st.none()), max_size=2), st.randoms(use_true_random=True))
def test_a_damaged_message_is_a_message_or_a_bad_message(sent, random):
    whole = encode(Dispatch("", "lease", 1, sent))
    assert encode(DECODERS[0](whole)) == whole
    for _ in range(100):
        frame, at = bytearray(whole), random.randrange(len(whole))
        frame[at : at + random.randrange(3)] = random.randbytes(random.randrange(3))
        decode_everywhere(bytes(frame))


def test_senseless_orders_and_pulls_leave_a_rank_serving_as_before(server, context):
    expected, rank = stream(server), server.ranks(role="decode")[0]
    boot, address = rank["payload"]["boot_id"], handoff_address(rank)
    control, handoff = Poller(context, server.decode), Poller(context, address)
    # The rank pulls from itself, so that both sides of a handoff get nonsense.
    own = Source("a", rank["id"], boot, address, segment=Segment(**rank["payload"]["segment"]))
    changes = {"task": tasks, "boot_id": st.just("old"), "address": st.just("no address"), "segment": st.none()}
    sources = st.fixed_dictionaries({}, optional=changes).map(lambda fields: structs.replace(own, **fields))
    about = (tasks, st.sampled_from([boot, boot, "old"]), st.sampled_from([KEY, KEY, b""]))
    asks = st.builds(Pull, *about, counts, st.booleans()) | st.builds(Release, *about)
    serial, lease = itertools.count(), ""

    def claim(*args, **fields):
        control.send(encode(GetPayload(task_id := str(next(serial)), Claim(*args, **fields))))
        while not control.socket.poll(100) or (reply := control.receive())["task_id"] != task_id:
            assert "can't go on" not in server.log, server.log
        return reply["report"]["lease"]

    @seeded(250)
    @given(st.lists(st.one_of(orders(sources), orders(sources).map(lambda x: x), asks), min_size=2, max_size=8))
    def obeys(messages):
        nonlocal lease
        lease, sent = claim(lease, abandon=True), 0
        for message in messages:
            if isinstance(message, Ask):
                handoff.send(encode(message))
            else:
                control.send(encode(Dispatch("", lease, sent := sent + 1, [message])))
            assert claim(lease, sent) == lease
        while handoff.socket.poll(2):
            handoff.socket.recv_multipart()

    obeys()
    claim(lease, abandon=True)
    server.until_idle()
    assert stream(server) == expected
