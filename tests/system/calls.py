"""Requests that the tests make again and again, through the `openai` package."""

import base64
import io
import threading
from concurrent.futures import Future

import numpy as np
from PIL import Image

from tests.processes import PATIENCE


def later(call, *args, **options):
    """Runs the call on a thread of its own, and gives a function that waits for its result."""
    future = Future()

    def run():
        try:
            future.set_result(call(*args, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return lambda: future.result(PATIENCE)


def together(call, arguments):
    return [result() for result in [later(call, argument) for argument in arguments]]


def stream(server, prompt="Once upon a time", *, max_tokens=40, seed=1, temperature=1.0, model="tiny", **extras):
    """The token ids and the text of a streamed completion, which must end properly."""
    extras = {"ignore_eos": True, "return_token_ids": True} | extras
    with server.client() as client:
        options = {"max_tokens": max_tokens, "seed": seed, "temperature": temperature, "extra_body": extras}
        chunks = client.completions.create(model=model, prompt=prompt, stream=True, **options)
        choices = [chunk.choices[0] for chunk in chunks]
    assert choices[-1].finish_reason
    return [token for choice in choices for token in choice.token_ids], "".join(choice.text for choice in choices)


def draw(server, work, model="painter"):
    """The pixels that the server gives for an `ImageWork`."""
    extras = {"seed": work.seed, "num_inference_steps": work.steps}
    extras |= {"guidance_scale": work.guidance_scale, "negative_prompt": work.negative_prompt}
    with server.client() as client:
        size = f"{work.width}x{work.height}"
        return pixels(client.images.generate(model=model, prompt=work.prompt, size=size, extra_body=extras).data[0])


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(image.b64_json))))
