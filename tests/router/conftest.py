from contextlib import closing

import openai
import pytest
from msgspec.structs import replace

from tests.router.api import cards
from tests.router.api.gateway import Server


@pytest.fixture(scope="package")
def shared_server():
    served = {
        "org/smol": cards.smol(),
        "hermes": cards.hermes(),
        "llama": cards.llama(),
        "pieces": cards.sentencepiece(),
        "embedder": replace(cards.sentencepiece(), generates=False, embedding_size=4, chat_template=None),
        "painter": cards.PAINTER,
    }
    with closing(Server(served)) as server:
        yield server


@pytest.fixture(scope="package")
def shared_client(shared_server):
    with openai.OpenAI(base_url=f"{shared_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def server(shared_server):
    shared_server.on_loop(shared_server.gateway.reset)
    return shared_server


@pytest.fixture
def gateway(server):
    return server.gateway


@pytest.fixture
def client(server, shared_client):
    return shared_client
