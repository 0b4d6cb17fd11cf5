"""Headless Chromium, for the status page."""

import io
import os
import shutil
from contextlib import contextmanager

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
PATIENCE_MS = 60_000

expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def tab(browser, server, **options):
    """Fails on a script error, on a breach of the page's policy, and on a request to anywhere else."""
    with browser.new_context(**{"reduced_motion": "reduce"} | options) as context:
        page, problems, urls = context.new_page(), [], []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda line: "Failed to load" in line.text or problems.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        try:
            yield page
        finally:
            assert problems == []
        assert all(url.startswith((server.url, "data:", "blob:")) for url in urls)


def send(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Prompt").press("Enter")


def png(name, colour="red"):
    Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
    return {"name": name, "mimeType": "image/png", "buffer": file.getvalue()}


def give(page, event, file):
    """Pastes or drops a file."""
    script = """(target, [event, name, type, bytes]) => {
      const data = new DataTransfer();
      data.items.add(new File([new Uint8Array(bytes)], name, { type }));
      const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
      return target.dispatchEvent(new (event === "paste" ? ClipboardEvent : DragEvent)(event, options));
    }"""
    left_to_the_browser = page.get_by_label("Prompt").evaluate(
        script, [event, file["name"], file["mimeType"], [*file["buffer"]]]
    )
    assert not left_to_the_browser
