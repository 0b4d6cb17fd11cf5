"""Real ranks under --dp-attention and --cp: handoffs between any two layouts, the other features, and a death."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import torch

from adapter.handoff import NO_TICKET, AskTrial, Read, Served, Trial
from node.handoff.transports.caller import Caller
from tests.census.verdict import LONG
from tests.node.text.driver import own_logits
from tests.node.text.lora.adapters import make_lora, peft_picks
from tests.node.text.speculation.heads import Eagle, Mtp, save_target
from tests.processes import node, router
from tests.system.calls import later, stream, together
from tests.system.test_sharding import SECRET, split, transports, workers

BLOCKS = 48
LAYOUTS = {"cp": ("--cp", 2), "dp": ("--dp-attention", 2, "--kv-blocks", 2 * BLOCKS), "whole": ()}


def prompt(length, first):
    return [first, *(3 + (7 * index + length) % 220 for index in range(length - 1))]


def assert_greedy(server, model, prompts):
    answers = together(lambda each: stream(server, each, max_tokens=12, temperature=0)[0], prompts)
    for each, tokens in zip(prompts, answers, strict=True):
        assert tokens == own_logits(model, each + tokens[:-1])[len(each) - 1 :].argmax(1).tolist()
    server.until_idle()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, faults, pytestconfig):
    """A prefill rank and a decode rank of each layout, with an EAGLE head and an adapter."""
    root = tmp_path_factory.mktemp("wide")
    model = save_target(root / "model", "qwen3_moe", num_hidden_layers=3, max_position_embeddings=1024)
    Eagle(root / "head", model, "speculators")
    make_lora(root / "lora", root / "model", r=4, lora_alpha=400, target_modules=["q_proj", "v_proj", "o_proj"])
    flags = ["--served-model-name", "tiny", "--kv-blocks", BLOCKS, "--max-batch-tokens", 128]
    flags += ["--draft-model", root / "head", "--lora", f"tuned={root / 'lora'}"]
    with ExitStack() as stack:
        nodes = {
            name: stack.enter_context(node(root / "model", "prefill=1,decode=1", *flags, *own, env=faults.env))
            for name, own in LAYOUTS.items()
            if own or pytestconfig.getoption("--sweep")  # test_upgrade.py pairs these layouts with whole ranks too
        }
        yield SimpleNamespace(root=root, model=model, nodes={name: each.started() for name, each in nodes.items()})


@contextmanager
def between(cluster, prefill, decode):
    ranks = SimpleNamespace(addresses=[cluster.nodes[prefill].addresses[0], cluster.nodes[decode].addresses[1]])
    with router([ranks], "--split", "always") as server:
        yield server.started().until_ranks(2)


@pytest.mark.parametrize(
    ("first", "prefill", "decode"),
    [
        (3, "dp", "cp"),
        pytest.param(4, "cp", "whole", marks=pytest.mark.sweep),
        pytest.param(5, "whole", "dp", marks=pytest.mark.sweep),
        pytest.param(6, "whole", "cp", marks=pytest.mark.sweep),
    ],
)
def test_any_two_layouts_hand_off_a_prompt_that_is_too_long_for_one_stripe(cluster, first, prefill, decode):
    with between(cluster, prefill, decode) as server:
        assert_greedy(server, cluster.model, [prompt(length, first) for length in (1, 40, 16 * BLOCKS * 3 // 4)])
        assert (server.metric("baton_handoff_seconds_count"), server.metric("baton_retries_total")) == (3, 0)


class TestStripesIntoReplicas:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, cluster):
        with between(cluster, "cp", "dp") as server:
            yield server

    def test_prefixes_hit_and_proposals_are_accepted(self, server, cluster):
        for ending in ([], [9, 8]):
            assert_greedy(server, cluster.model, [prompt(300, 7) + ending, prompt(70, 8) + ending])
        assert server.metric("baton_cached_prompt_tokens_total") == 288 + 64
        assert cluster.nodes["dp"].metric("baton_rank_spec_accepted_tokens_total") > 0

    def test_no_page_of_a_request_passes_for_a_trial_page(self, server, cluster):
        assert_greedy(server, cluster.model, [prompt(16 * BLOCKS * 3 // 4, 11)])
        with Caller(f"tcp://127.0.0.1:{server.ranks(role='prefill')[0]['payload']['handoff_port']}", None) as caller:
            trial = caller.ask(AskTrial(), Trial)[0].chunk
            assert caller.ask(Read(NO_TICKET, trial.blocks[:1], trial.shards[0].cells, raw=True), Served)[1]
            for page in range(BLOCKS):
                with pytest.raises(ValueError, match="turned a Read down"):
                    caller.ask(Read(NO_TICKET, [page], trial.shards[0].cells, raw=True), Served)

    def test_an_adapter_gives_what_peft_does(self, server, cluster):
        tuned, base = together(lambda name: stream(server, LONG, temperature=0, model=name)[0], ["tuned", "tiny"])
        assert tuned == peft_picks(cluster.root / "model", cluster.root / "lora", LONG, tuned) != base

    def test_a_text_that_only_two_replicas_together_could_hold_is_refused(self, server):
        payload = server.ranks(role="decode")[0]["payload"]
        assert (payload["max_block_num"], payload["replica_requests"]) == (BLOCKS, [0, 0])
        assert server.http("/v1/completions", {"prompt": [5], "max_tokens": 16 * BLOCKS + 9})[0] == 400

    def test_the_metrics_count_each_experts_tokens(self, server, cluster):
        config, stripes = cluster.model.config, cluster.nodes["cp"]

        def counts():
            return [stripes.metric("baton_rank_expert_tokens_total", expert=str(n)) for n in range(config.num_experts)]

        before = counts()
        stream(server, prompt(51, 9), max_tokens=1)
        routed = cluster.model(torch.tensor([prompt(51, 9)]), output_router_logits=True)
        chosen = [logits.topk(config.num_experts_per_tok).indices.flatten() for logits in routed.router_logits]
        expected = sum(each.bincount(minlength=config.num_experts) for each in chosen).tolist()
        assert [after - earlier for after, earlier in zip(counts(), before, strict=True)] == expected

    def test_a_stream_outlives_an_idle_worker(self, server, cluster, faults):
        expected = stream(server, prompt(40, 10))
        with faults.planted("hold", at=1):
            answer = later(stream, server, prompt(40, 10))
            faults.victim()
            workers(server, "decode")[1].kill()
            cluster.nodes["dp"].expect(r"died \(worker 1")
        assert answer() == expected


@pytest.mark.sweep
def test_states_cross_over_tcp_between_layouts_that_also_split_heads_and_layers(tmp_path):
    kinds = ["linear_attention", "full_attention"]
    model = Mtp(tmp_path, "qwen3_5_moe_text", num_hidden_layers=2, layer_types=kinds).target
    decode = "--dp-attention", 2, "--pp", 2, "--transport", "tcp"
    with split(tmp_path, ("--cp", 2, "--tp", 2), decode, SECRET) as server:
        for ending in ([], [9, 8]):
            assert_greedy(server, model, [prompt(length, 3) + ending for length in (1, 40, 120)])
        assert transports(server) == {"tcp"} and server.metric("baton_retries_total") == 0
        assert server.metric("baton_cached_prompt_tokens_total") > 0
