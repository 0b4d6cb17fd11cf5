"""Headless Chromium drives the status page of a real server."""

import json
import os
import shutil
import signal
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.processes import node, router

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
KEY = "sk-clé-<&>"
PATIENCE_MS = 60_000

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def nodes(browser, tiny, painter, faults):
    with (
        node(tiny, "prefill=1,decode=1", "--served-model-name", MARKUP, env=faults.env) as text,
        node(painter, "encode=1,denoise=1,vae=1", "--served-model-name", "painter", env=faults.env) as image,
    ):
        yield text.started(), image.started()


@pytest.fixture(scope="module")
def server(nodes):
    with router(nodes, "--split", "always") as command:
        yield command.started().until_ranks(5)


@contextmanager
def tab(browser, server, **options):
    """Fails on a script error, on a breach of the page's policy, and on a request to anywhere else."""
    with browser.new_context(**options) as context:
        page, problems, urls = context.new_page(), [], []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda line: "Failed to load" in line.text or problems.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        try:
            yield page
        finally:
            assert problems == []
        assert all(url.startswith((server.url, "data:")) for url in urls)


def send(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Prompt").press("Enter")


def test_with_a_key_the_page_gives_nothing_away_until_it_is_typed(browser, nodes):
    with router(nodes[:1], "--api-key", KEY) as guarded, tab(browser, guarded.started()) as page:
        reply = page.goto(guarded.url)
        assert reply.status == guarded.http("/status")[0] == 401
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        assert "unsafe" not in reply.headers["content-security-policy"]
        for key in ("wrong", f" {KEY} "):
            expect(page.locator("main")).to_be_hidden()
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Open").click()
            expect(page.get_by_text("did not accept" if key == "wrong" else "Serving")).to_be_visible()
        page.reload()
        page.get_by_label("Max tokens").fill("5")
        send(page, "Hello")
        expect(page.locator(".turn.model small")).to_contain_text("the first after")

        guarded.process.send_signal(signal.SIGINT)
        expect(page.get_by_role("status")).to_contain_text("No answer since")


def test_an_image_shows_its_previews(browser, server, faults):
    with tab(browser, server) as page:
        page.goto(server.url)
        page.get_by_role("button", name="painter").click()
        with faults.planted("hold", at=20):
            send(page, MARKUP)
            expect(page.get_by_alt_text("Preview 1")).to_be_visible()
        expect(page.get_by_alt_text(MARKUP)).to_be_visible()
        expect(page.locator(".track .denoise")).to_have_count(1)


def test_a_thousand_ranks_fit_a_phone_and_the_one_that_is_down_stands_out(browser, server):
    status = json.loads(server.http("/status")[1])
    pair = [rank for rank in status["ranks"] if rank["model"] == MARKUP]
    status["ranks"] = [pair[n % 2] | {"id": f"r{n:03}", "address": f"tcp://host:{n}"} for n in range(1000)]
    status["ranks"][777]["state"] = "down"
    with tab(browser, server, viewport={"width": 360, "height": 740}, color_scheme="dark") as page:
        page.route("**/status?*", lambda route: route.fulfill(json=status))
        page.goto(server.url)
        expect(page.locator(".cell")).to_have_count(1000)
        expect(page.locator(".rank.down code")).to_have_text("r777")
        assert page.locator("html").evaluate("html => html.scrollWidth") == 360
        page.locator('[data-rank="tcp://host:4"]').click()
        expect(page.locator(".rank.ready code")).to_have_text("r004")
        page.get_by_label("Find a rank").fill("R123")
        expect(page.locator(".rank code")).to_have_text(["r123"])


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
