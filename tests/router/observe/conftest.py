from contextlib import closing

import pytest

from tests.browser import MARKUP, chromium, tab
from tests.router.observe.toy_ranks import CHAT, FILMER, PAINTER, ToyRanks


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def toys(browser):
    with closing(ToyRanks()) as toys:
        yield toys


@pytest.fixture(scope="module")
def chat(toys):
    return toys.add(MARKUP, CHAT, "prefill", *["decode"] * 8)


@pytest.fixture(scope="module")
def painter(toys):
    return toys.add("painter", PAINTER, "encode", "denoise", "vae")


@pytest.fixture(scope="module")
def filmer(toys):
    return toys.add("filmer", FILMER, "mixed")


@pytest.fixture(scope="module")
def server(toys, chat, painter, filmer):
    with toys.router([*chat, *painter, *filmer]) as router:
        yield router.started().until_ranks(13)


@pytest.fixture
def page(browser, server):
    with tab(browser, server, viewport={"width": 1360, "height": 900}) as page:
        page.goto(server.url)
        page.get_by_label("Max tokens").fill("8")
        yield page
