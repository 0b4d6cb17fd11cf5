import json

import pytest
import zmq

from tests.node.diffusion.pipelines import save_stable_diffusion, set_sampler
from tests.node.text.checkpoints import CHAT_TEMPLATE, make_checkpoint
from tests.system.faults import Faults

TOOLS = "{% for tool in tools or [] %}To use {{ tool.function.name }}, write <tool_call>.\n{% endfor %}"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama whose tokens are bytes, so that its text is full of split characters. It calls tools as Qwen."""
    folder = make_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=8192)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": TOOLS + CHAT_TEMPLATE}))
    return folder


@pytest.fixture(scope="session")
def painter(tmp_path_factory):
    """A random Stable Diffusion. Its sampler draws noise at each step, so a generator that is mishandled shows."""
    return set_sampler(save_stable_diffusion(tmp_path_factory.mktemp("painter")), "EulerAncestralDiscreteScheduler")


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture
def context():
    context = zmq.Context()
    yield context
    context.destroy(linger=0)
