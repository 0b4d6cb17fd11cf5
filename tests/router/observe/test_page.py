"""Headless Chromium drives the status page of a real router, whose ranks are toys."""

import json
import re
import signal
from itertools import cycle

import pytest
from playwright.sync_api import expect

from node.settings import TierSettings
from node.tiers.jobs import Fault
from tests.browser import MARKUP, give, png, send, tab
from tests.processes import free_ports
from tests.router.observe.toy_ranks import CHAT

KEY = "sk-clé-<&>"
PHONE = {"width": 360, "height": 740}
DONE = "the first after"

# The lowest of WCAG's ratios among all visible texts, and the text that has it.
LEAST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((x) => ((x / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (at) => (at ? [...behind(at.parentElement), getComputedStyle(at).backgroundColor] : ["white"]);
  const hasText = (at) => at.placeholder || [...at.childNodes].some((node) => node.data?.trim());
  const texts = [...document.body.querySelectorAll("*")].filter((at) => at.checkVisibility() && hasText(at));
  const ratios = texts.map((at) => {
    const { color } = getComputedStyle(at, at.placeholder && "::placeholder");
    const ratio = luminance([...behind(at), color]) / luminance(behind(at));
    return [Math.max(ratio, 1 / ratio), at.placeholder ?? at.textContent];
  });
  return ratios.sort((one, other) => one[0] - other[0])[0];
}"""


def button(page, name):
    return page.get_by_role("button", name=name, exact=name in ("Send", "Stop"))


def facts(page):
    return page.locator(".turn.model small").last


def ask(page, prompt):
    """Gives the request's body."""
    with page.expect_request("**/v1/**") as sent:
        send(page, prompt)
    expect(facts(page)).to_contain_text(DONE)
    return sent.value.post_data_json


# The cluster.


def test_with_a_key_the_page_gives_nothing_away_until_it_is_typed(browser, toys, chat):
    with toys.router(chat, "--api-key", KEY) as guarded, tab(browser, guarded.started()) as page:
        reply = page.goto(guarded.url)
        assert reply.status == guarded.http("/status")[0] == 401
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        assert "unsafe" not in reply.headers["content-security-policy"]
        for key in ("wrong", f" {KEY} "):
            expect(page.locator("main")).to_be_hidden()
            page.get_by_label("API key").fill(key)
            button(page, "Open").click()
            expect(page.get_by_text("did not accept" if key == "wrong" else "Serving")).to_be_visible()
        page.reload()
        page.get_by_label("Max tokens").fill("5")
        ask(page, "Hello")


def test_the_model_and_its_chat_outlast_a_restart_and_a_send_that_fails_keeps_its_text(browser, toys, chat):
    later, [port] = toys.add("later", CHAT, "prefill", "decode"), free_ports(1)
    with toys.router([*chat, *later], port=port) as first, tab(browser, first.started()) as page:
        page.goto(first.url)
        button(page, "later").click()
        page.get_by_label("Max tokens").fill("3")
        ask(page, "w1")
        first.process.send_signal(signal.SIGINT)
        expect(page.get_by_role("status")).to_contain_text("No answer since")
        first.wait()

        send(page, "w2")
        expect(page.get_by_role("alert")).to_have_text(
            "The connection to the router failed. Try again once it is back."
        )
        expect(page.get_by_label("Prompt")).to_have_value("w2")

        with toys.router(chat, port=port) as second:  # it finds the other model first
            expect(button(page, "later")).to_contain_text("0/0")
            expect(button(page, "later")).to_have_attribute("aria-pressed", "true")
            ports = [int(toys.addresses[rank].rpartition(":")[2]) for rank in later]
            assert second.started().http("/ranks", {"ports": ports})[0] == 200
            expect(button(page, "later")).to_contain_text("2/2")
            body = ask(page, "w2")
        assert (body["model"], [each["role"] for each in body["messages"]]) == ("later", ["user", "assistant", "user"])
        expect(page.locator(".turn.user")).to_have_text(["w1", "w2"])


def test_a_thousand_ranks_fit_a_phone_and_the_one_that_is_down_stands_out(browser, server):
    status = json.loads(server.http("/status")[1])
    pair = [rank for rank in status["ranks"] if rank["model"] == MARKUP][:2]
    status["ranks"] = [pair[n % 2] | {"id": f"r{n:03}", "address": f"tcp://host:{n}"} for n in range(1000)]
    status["ranks"][777]["state"] = "down"
    with tab(browser, server, viewport=PHONE, color_scheme="dark") as page:
        page.route("**/status?*", lambda route: route.fulfill(json=status))
        page.goto(server.url)
        expect(page.locator(".cell")).to_have_count(1000)
        expect(page.locator(".rank.down code")).to_have_text("r777")
        assert page.locator("html").evaluate("html => html.scrollWidth") == 360
        page.locator('[data-rank="tcp://host:4"]').click()
        expect(page.locator(".rank.ready code")).to_have_text("r004")
        page.get_by_label("Find a rank").fill("R123")
        expect(page.locator(".rank code")).to_have_text(["r123"])


def test_the_keyboard_reaches_every_rank_and_focus_stays_put_through_updates(page, server):
    ask(page, "w1")
    status = json.loads(server.http("/status")[1])
    page.route("**/status?*", lambda route: route.fulfill(json=status))
    focused, row = page.locator(":focus"), page.locator(f'[data-request="{status["requests"][-1]["id"]}"]')
    expect(row).to_be_visible()
    page.get_by_label("Find a rank").focus()
    for key in ("Tab", "End", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".stage.decode .rank code")).to_have_text("toy-7")

    status["ranks"].append(status["ranks"][1] | {"id": "first", "address": "tcp://host:1"})
    expect(page.locator(".cell")).to_have_count(9)
    expect(focused).to_have_accessible_name("toy-7 on vm: ready, cache 0%")
    page.keyboard.press("Tab")  # one stop for all of a stage's ranks
    expect(focused).to_have_accessible_name("Only troubled")

    row.focus()
    id = row.get_attribute("data-request")
    status["requests"] = [status["requests"][-1] | {"id": "newer", "arrived": status["now"] + 1}]
    status["ranks"].pop()
    expect(page.locator(".cell")).to_have_count(8)
    expect(focused).to_have_attribute("data-request", id)


def test_a_ranks_card_shows_its_tiers_and_a_disk_that_fails(browser, toys):
    (rank,) = toys.add("tiered", CHAT, "mixed", tiers=TierSettings(host_bytes=2**20, folder="failing"))
    rank.tiers.disk.refuses = Fault.FULL
    with toys.router([rank]) as router, tab(browser, router.started().until_ranks(1)) as page:
        page.goto(router.url)
        expect(page.get_by_title("Cache tier")).to_have_text(["host0 B", "files0 B"])
        ask(page, "w1 w2 w3 w4 w5")
        expect(page.get_by_title("Cache tier")).to_have_text([re.compile("host[1-9].* kB"), "filesthe disk refuses"])


def test_an_opened_request_goes_on_to_its_end(page, toys, chat):
    with toys.holding(*chat[1:], after=3):
        send(page, "w1")
        page.locator(".request > button", has_text="running").click()
    expect(page.locator(".request", has=page.locator(".details"))).to_contain_text("1 → 8")
    expect(page.locator("[aria-expanded=true] .dot")).to_have_text("length")


def test_an_image_shows_its_previews_and_counts_as_one_request(page, server, toys, painter):
    def counted():
        return [
            server.metric(f"baton_{name}", model="painter")
            for name in ("requests_total", "request_queue_time_seconds_count")
        ]

    before = counted()
    button(page, "painter").click()
    with toys.holding(painter[1], after=5):
        send(page, MARKUP)
        expect(page.get_by_alt_text("Preview 1")).to_be_visible()
    expect(page.get_by_alt_text(MARKUP)).to_be_visible()
    assert counted() == [count + 1 for count in before]
    expect(page.locator(".request .dot")).to_have_text(["stop"] * int(before[0] + 1))


def test_on_a_phone_either_way_up_nothing_is_hidden_or_cramped(page):
    page.set_viewport_size(PHONE)
    ask(page, "w1 w2 w3")
    expect(page.get_by_text("3 → 8")).to_be_visible()
    button(page, "painter").click()
    send(page, "a cat")
    expect(page.get_by_alt_text("a cat")).to_be_visible()
    for width, height in ((360, 740), (844, 390), (1200, 800)):
        page.set_viewport_size({"width": width, "height": height})
        assert min(card.bounding_box()["width"] for card in page.locator(".rank").all()) > 180
        assert page.locator(".turn.model").bounding_box()["height"] < page.locator("#turns").bounding_box()["height"]
        assert page.locator("html").evaluate("html => html.scrollWidth") == width


def test_all_text_has_a_contrast_of_four_and_a_half(page, server):
    ask(page, "w1")
    status = json.loads(server.http("/status")[1])
    for rank, state in zip(status["ranks"], cycle(["ready", "down", "draining"]), strict=False):
        rank.update(state=state, note="a note")
    status["requests"][0]["outcome"] = "failed"
    page.route("**/status?*", lambda route: route.fulfill(json=status))
    expect(page.get_by_role("status")).to_contain_text("down")
    page.locator(".request > button").first.click()
    for model in ("painter", "bold"):
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            ratio, text = page.evaluate(LEAST_CONTRAST)
            assert ratio >= 4.5, (scheme, text)
        button(page, model).click()


# The playground.


def test_a_chat_and_its_draft_go_on_behind_another_models_tab(page, toys, chat):
    with toys.holding(*chat[1:], after=3):
        send(page, MARKUP)
        page.get_by_label("Prompt").fill("a draft")
        button(page, "painter").click()
        expect(page.locator(".turn")).to_have_count(0)
        expect(page.get_by_label("Prompt")).to_have_value("")
        expect(button(page, "Send")).to_be_visible()
    button(page, "bold").click()
    expect(facts(page)).to_contain_text("8 tokens")
    expect(page.locator(".turn.user")).to_have_text(MARKUP)
    expect(page.get_by_label("Prompt")).to_have_value("a draft")


def test_a_refused_prompt_stays_in_its_box_and_out_of_the_chat(page):
    send(page, long := "w1 " * 2000)
    expect(page.get_by_role("alert")).to_contain_text("1024 tokens")
    expect(page.get_by_label("Prompt")).to_have_value(long)
    expect(page.locator(".turn")).to_have_count(0)
    assert ask(page, "w2")["messages"] == [{"role": "user", "content": "w2"}]
    expect(page.locator("#problem")).to_be_hidden()


def test_a_double_click_sends_and_does_not_stop(page, toys, chat):
    with toys.holding(*chat[1:], after=3):
        page.get_by_label("Prompt").fill("w1")
        button(page, "Send").dblclick()
        expect(facts(page)).to_contain_text("First token after")
    expect(facts(page)).to_contain_text("8 tokens")


def test_a_wrong_limit_is_named_and_blocks_only_the_send_that_it_is_for(page, server, toys, chat):
    with toys.holding(*chat[1:], after=3):
        send(page, "w1")
        expect(facts(page)).to_contain_text("First token after")
        page.get_by_label("Max tokens").fill("0")
        button(page, "Stop").click()
        expect(facts(page)).to_have_text("Stopped")
    send(page, "w2")
    expect(page.get_by_role("alert")).to_contain_text("Max tokens must be")
    expect(page.get_by_label("Max tokens")).to_be_focused()
    button(page, "painter").click()
    send(page, "a dog")
    expect(page.get_by_alt_text("a dog")).to_be_visible()


def test_the_temperature_is_sent_and_an_answer_says_what_cut_it_off(page):
    assert "temperature" not in ask(page, "w1")
    expect(facts(page)).to_contain_text("Cut off by Max tokens.")
    button(page, "Clear").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("")
    assert ask(page, "w1 " * 1020)["temperature"] == 0
    expect(facts(page)).to_contain_text("Cut off by the model's limit. 4 tokens")


def test_after_a_recovery_the_reply_credits_the_rank_that_finished_it(browser, toys):
    prefill, *decodes = ranks = toys.add("fragile", CHAT, "prefill", "decode", "decode")
    with toys.router(ranks) as router, tab(browser, router.started().until_ranks(3)) as page:
        page.goto(router.url)
        page.get_by_label("Max tokens").fill("8")
        with toys.holding(*decodes, after=3) as held:
            send(page, "w1")
            expect(page.locator(".request")).to_contain_text("1 → 4")
            toys.kill(victim := held[0])
        [survivor] = {*decodes} - {victim}
        expect(facts(page)).to_contain_text(f"prefill {prefill.id} → decode {survivor.id}, after a recovery")


def test_a_picture_is_chosen_pasted_or_dropped_and_any_other_file_is_named(page):
    give(page, "drop", png("early.png"))
    expect(page.get_by_role("alert")).to_contain_text("does not take pictures")
    button(page, "painter").click()
    with page.expect_file_chooser() as chooser:
        button(page, "Add a picture").click()
    chooser.value.set_files(png("chosen.png"))
    button(page, "Remove chosen.png").click()
    expect(page.locator("#pictures")).to_be_hidden()
    give(page, "paste", png("pasted.png"))
    expect(button(page, "Remove pasted.png")).to_be_visible()
    give(page, "drop", png("notes.png") | {"buffer": b"only text"})
    expect(page.get_by_role("alert")).to_contain_text("notes.png is not a picture")
    give(page, "drop", png(f"{MARKUP}.png"))
    expect(page.locator("#pictures button")).to_have_accessible_name(f"Remove {MARKUP}.png")  # an edit takes one
    with page.expect_response("**/v1/images/edits"):
        send(page, "in blue")
    expect(page.get_by_alt_text("in blue")).to_be_visible()
    expect(page.locator(".turn.user img")).to_be_visible()


def test_a_video_starts_from_a_picture_shows_its_progress_and_plays(page, toys, filmer):
    button(page, "filmer").click()
    give(page, "paste", png("first.png", "red"))
    expect(button(page, "Remove first.png")).to_be_visible()
    page.get_by_label("Seconds").fill("1")
    with toys.holding(*filmer, after=6):  # two encoding steps, and half of the denoising
        send(page, "a wave")
        expect(page.get_by_label("Progress")).to_have_js_property("value", 45)
    expect(facts(page)).to_contain_text("64x64, 1")
    played = page.locator("video").evaluate("""async (video) => {
      await video.play();
      await new Promise((resolve) => video.requestVideoFrameCallback(resolve));
      const canvas = new OffscreenCanvas(1, 1).getContext("2d");
      canvas.drawImage(video, 0, 0);
      return [video.duration, ...canvas.getImageData(0, 0, 1, 1).data];
    }""")
    assert played == [pytest.approx(9 / 8, abs=0.01), *(pytest.approx(each, abs=20) for each in (255, 0, 0, 255))]


def test_stopping_a_video_deletes_its_job_and_frees_its_rank(page, server, toys, filmer):
    button(page, "filmer").click()
    with toys.holding(*filmer, after=3):
        with page.expect_response("**/v1/videos") as created:
            send(page, "a wave")
        expect(facts(page)).to_contain_text("% made")
        button(page, "Stop").click()
        expect(facts(page)).to_have_text("Stopped")
        assert server.http(f"/v1/videos/{created.value.json()['id']}")[0] == 404
        expect(page.locator(".request .dot").first).to_have_text("cancelled")
    server.until_idle()
    expect(page.get_by_label("Progress")).to_have_count(0)
