"""Ranks of several real processes give what one process gives, and live and die as one."""

import os
import signal
from contextlib import ExitStack, contextmanager

import diffusers
import msgpack
import psutil
import pytest
import torch
import transformers
import zmq

from tests.node.diffusion.pipelines import difference, reference, save_flux, save_qwen_image, save_stable_diffusion
from tests.node.diffusion.ranks import work
from tests.node.handoff.extras import needs
from tests.node.text.checkpoints import make_checkpoint
from tests.processes import PATIENCE, node, router, serve, until, until_gone
from tests.system.calls import later, pixels, stream, together
from tests.system.faults import injecting

SECRET = ("--cluster-secret", "a secret of some length")
# The longest takes several steps, which overlap under --pp, and crosses in several chunks.
PROMPTS = [[3 + (7 * index + length) % 250 for index in range(length)] for length in (1, 40, 700)]


def unsharded(folder, prompt, count=12):
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder), list(prompt)
    with torch.inference_mode():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def assert_unsharded_tokens(server, folder):
    given = together(lambda prompt: stream(server, prompt, max_tokens=12, temperature=0)[0], PROMPTS)
    assert given == [unsharded(folder, prompt) for prompt in PROMPTS]
    server.until_idle()


@contextmanager
def split(folder, prefill, decode, both=(), **options):
    """A router before a prefill node and a decode node, each with its own flags."""
    common = ("--served-model-name", "tiny", "--kv-blocks", 128, *both)
    with ExitStack() as stack:
        roles = {"prefill=1": prefill, "decode=1": decode}
        nodes = [stack.enter_context(node(folder, role, *own, *common, **options)) for role, own in roles.items()]
        server = stack.enter_context(router(nodes, "--split", "always", *both))
        server.prefill, server.decode = (each.started() for each in nodes)
        yield server.started().until_ranks(2)


def transports(server):
    return until(lambda: set(server.ranks(role="decode")[0]["payload"]["transports"].values()), "a handoff is shown")


def workers(server, role):
    return [psutil.Process(worker["pid"]) for worker in server.ranks(role=role)[0]["payload"]["workers"]]


class TestPrefillOfTwoWorkersIntoDecodeOfOne:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny, faults):
        with split(tiny, ("--tp", 2, "--freeze-timeout", 4), (), env=faults.env) as server:
            yield server

    def test_the_tokens_are_the_unsharded_ones(self, server, tiny):
        assert_unsharded_tokens(server, tiny)
        assert transports(server) == {"shm"}

    def test_the_workers_listen_on_loopback_alone(self, server):
        sockets = [each for worker in workers(server, "prefill") for each in worker.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}

    @pytest.mark.parametrize(
        ("blow", "report"),
        [(signal.SIGKILL, r"died \(worker 1, exit code -9"), (signal.SIGSTOP, "4 s of silence from worker 1")],
    )
    def test_an_idle_rank_that_loses_a_worker_leaves_whole_and_comes_back(self, server, tiny, blow, report):
        processes, boot_id = workers(server, "prefill"), server.ranks(role="prefill")[0]["payload"]["boot_id"]
        os.kill(processes[1].pid, blow)
        server.prefill.expect(report)
        until_gone(processes)
        until(lambda: server.ranks(role="prefill")[0]["payload"]["boot_id"] != boot_id, "the rank has restarted")
        assert_unsharded_tokens(server.until_ranks(2), tiny)


class TestPipelinedPrefillIntoTensorParallelDecode:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny, faults):
        with split(tiny, ("--pp", 2), ("--tp", 2, "--transport", "tcp"), SECRET, env=faults.env) as server:
            yield server

    def test_the_tokens_are_the_unsharded_ones(self, server, tiny):
        assert_unsharded_tokens(server, tiny)
        assert transports(server) == {"tcp"}

    def test_a_stream_outlives_a_worker(self, server, tiny, faults):
        with faults.planted("hold", at=5):
            answer = later(stream, server, PROMPTS[1], max_tokens=12, temperature=0)
            faults.victim()
            workers(server, "decode")[1].kill()
            server.decode.expect(r"died \(worker 1")
        assert answer()[0] == unsharded(tiny, PROMPTS[1])


# Worker 1 raises in the middle of a step, for one prompt.
SABOTAGE = """
import sys
if "node.rank" in sys.orig_argv:
    from node.text.models.decoder import Decoder
    enter = Decoder._fill_input
    def _fill_input(self, tokens, hidden):
        if self.part.worker == 1 and list(tokens) == [258] * 5:
            raise MemoryError("injected")
        enter(self, tokens, hidden)
    Decoder._fill_input = _fill_input
"""


def test_experts_on_two_workers_give_the_unsharded_tokens_and_an_error_names_its_worker(tmp_path):
    folder = make_checkpoint(tmp_path / "model", "qwen3_moe", max_position_embeddings=1024)
    flags = ("--served-model-name", "tiny", "--ranks", "mixed=1", "--ep", 2)
    with serve(folder, *flags, env=injecting(SABOTAGE, tmp_path)) as server:
        assert_unsharded_tokens(server.started(), folder)
        processes = workers(server, "mixed")
        later(stream, server, [258] * 5)
        server.expect(r"died \(worker 1, exit code 1\): MemoryError: injected")
        until_gone(processes)
    assert len(processes) == 2


def test_nixl_carries_the_kv_and_connect_rdma_tries_it(tiny):
    needs("nixl")
    flags = ("--transport", "nixl")
    with split(tiny, flags, (*flags, "--tp", 2), env={"UCX_TLS": "tcp"}) as server:
        assert_unsharded_tokens(server, tiny)
        assert transports(server) == {"nixl"}
        port = server.ranks(role="prefill")[0]["payload"]["handoff_port"]
        with zmq.Context() as context, context.socket(zmq.REQ) as poller:
            poller.linger, poller.rcvtimeo = 0, 1000 * PATIENCE
            poller.connect(server.decode.addresses[0])
            poller.send(msgpack.packb({"task_id": "1", "cmd": "connect_rdma", "ip": "127.0.0.1", "rdma_ports": [port]}))
            assert msgpack.unpackb(poller.recv())["result"]["success"]
        sockets = [each for worker in workers(server, "decode") for each in worker.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_a_layout_that_cannot_work_is_refused_with_those_that_would(tiny):
    with node(tiny, "mixed=1", "--tp", 7) as command:
        assert command.wait() == 1
    assert "--tp 7 is more than the model's 6 heads. Use --tp 1 to 6" in command.log


def with_two_heads(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    torch.manual_seed(0)
    wider = type(pipeline.transformer).from_config(pipeline.transformer.config, num_attention_heads=2)
    for block in wider.transformer_blocks:  # or else the prompt would hardly show
        block.attn.add_v_proj.weight.data *= 30
    wider.save_pretrained(folder / "transformer")
    return folder


@pytest.mark.parametrize(
    ("save", "flags"),
    [
        (save_stable_diffusion, ("--cfg-parallel", 2)),
        (lambda folder: with_two_heads(save_flux(folder)), ("--cp", 2)),
        (lambda folder: with_two_heads(save_qwen_image(folder)), ("--cfg-parallel", 2, "--cp", 2)),
    ],
    ids=["stable-diffusion", "flux", "qwen-image"],
)
def test_a_sharded_denoiser_draws_the_unsharded_image(tmp_path, save, flags):
    folder, guided = save(tmp_path), {"true_cfg_scale": 3.0} if "--cp" in flags else {}
    works = [
        work("two foxes", steps=3, negative_prompt="blurry, dark", **guided),
        work("one row for two groups", seed=2, steps=2, guidance_scale=1.0),
        work("an odd number of tokens", steps=2, width=24, height=24, negative_prompt=" ", **guided),
        work("one token", steps=2, width=8, height=8),
    ]
    with serve(folder, "--served-model-name", "painter", "--ranks", "mixed=1", "--dtype", "float32", *flags) as server:
        client = server.started().client()

        def draw(each):
            extras = {"seed": each.seed, "num_inference_steps": each.steps}
            extras |= {"negative_prompt": each.negative_prompt, "true_cfg_scale": each.true_cfg_scale}
            extras |= {"guidance_scale": each.guidance_scale}
            size = f"{each.width}x{each.height}"
            return pixels(
                client.images.generate(model="painter", prompt=each.prompt, size=size, extra_body=extras).data[0]
            )

        pictures = together(draw, works)
    for picture, each in zip(pictures, works, strict=True):
        expected = reference(folder, each)
        assert difference(picture, expected) <= 1 and (picture != expected).mean() < 0.02, each.prompt
