"""Headless Chromium drives the status page of a real server. tests/router/observe has the rest, on toy ranks."""

import os
import signal
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect

from tests.browser import MARKUP, chromium, send, tab
from tests.processes import node, router


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(browser, tiny, faults):
    with (
        node(tiny, "prefill=1,decode=1", "--served-model-name", MARKUP, env=faults.env) as text,
        router([text], "--split", "always") as command,
    ):
        yield command.started().until_ranks(2)


def test_a_chat_streams_through_the_death_of_a_rank_and_markup_stays_text(browser, server, faults):
    def endless(route):
        """A random model may stop at any token."""
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    with tab(browser, server) as page:
        page.route("**/v1/chat/completions", endless)
        assert page.goto(server.url).status == 200
        expect(page.locator("#models [aria-pressed=true] .clip")).to_have_text(MARKUP)
        page.get_by_label("Max tokens").fill("60")
        with faults.planted("hold", at=30):
            send(page, MARKUP)
            expect(page.locator(".turn.model .output")).not_to_be_empty()
            expect(page.locator(".request")).to_contain_text("running")
            expect(page.locator(".stage.decode .rank")).to_contain_text("1 running")
            expect(page.locator(".flow:not(.plain)")).to_contain_text("B/sshm")
            with killed(faults.victim()):
                expect(page.locator(".stage.decode .rank.down")).to_contain_text("down")
                expect(page.get_by_role("status")).to_have_text("No route for 1 model")
                expect(page.locator(".track .recovery")).to_be_visible()
        expect(page.locator(".turn.model small")).to_contain_text("60 tokens")
        expect(page.locator(".request")).to_contain_text("recovered")
        page.locator(".request > button").click()
        expect(page.locator(".details")).to_contain_text("crash")
        expect(page.locator(".plot", has_text="Between tokens").locator(".figure")).to_contain_text(" ms")
        expect(page.locator(".turn.user")).to_have_text(MARKUP)
        assert page.locator("img, b:text('bold')").count() == 0


@contextmanager
def killed(pid):
    """Kills a rank, and keeps its engine from restarting it meanwhile."""
    engine = psutil.Process(pid).parent()
    engine.suspend()
    try:
        os.kill(pid, signal.SIGKILL)
        yield
    finally:
        engine.resume()
