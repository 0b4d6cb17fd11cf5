"""Brings a new generation to where a stored background response stands."""

import logging
from collections.abc import Iterable
from itertools import groupby

import msgspec

from router.api.backend import Backend
from router.api.body import fields_renamed
from router.api.chat_request import ChatRequest
from router.api.client import Client
from router.api.responses.body import FIELD_NAMES, ResponsesBody
from router.api.responses.record import Plan, Step, decode_plan
from router.api.responses.recorder import Recorder
from router.api.responses.stored import StoredResponse
from router.api.responses.tools import Toolbox
from router.errors import ApiError

log = logging.getLogger("baton.router")


async def restore(backend: Backend, client: Client, stored: StoredResponse) -> Recorder:
    def translate() -> tuple[Plan, Toolbox, ChatRequest]:
        plan = decode_plan(stored.opening)
        body = msgspec.json.decode(plan.body, type=ResponsesBody)
        toolbox = Toolbox(body.tools)
        return plan, toolbox, body.request(stored.input_items(), [], toolbox)

    def replay(plan: Plan, recorder: Recorder) -> int:
        steps = [step for progress in stored.progress for step in progress.steps]
        output = [step.token for step in steps if step.token is not None]
        deltas = recorder.generation.resume(plan.work, output, weights)
        if _merged(map(recorder.step, deltas)) != _merged(steps):
            raise ApiError(500, "Its router went away, and the model's template or parser has changed since.")
        return len(output)

    pool, weights = backend.pool_for(client), stored.progress[-1].fingerprint
    with fields_renamed(FIELD_NAMES):
        plan, toolbox, request = await pool.run(client, translate)
        recorder = Recorder(await request.prepare(backend, client, stored.opening.id, weights), toolbox)
    count = await pool.run(client, replay, plan, recorder)
    log.info("Taking over a background response after %d tokens", count, extra={"request_id": client.origin.id})
    return recorder


def _merged(steps: Iterable[Step]) -> list[tuple[str, str]]:
    """What the client has got, however it was cut into pieces."""
    runs = groupby((piece for step in steps for piece in step.pieces), lambda piece: piece.kind)
    return [(kind, "".join(piece.text for piece in run)) for kind, run in runs]
