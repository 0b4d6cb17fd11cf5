import asyncio
import json
import math
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from adapter.results import Progress
from adapter.roles import Stage
from router.api.jobs import JOBS
from router.api.videos.record import FIRST_PIECE, PIECE_BYTES, Place, read_video
from router.request import End, Outcome
from router.store.entries import Key
from tests.processes import until
from tests.router.api.gateway import film, silent
from tests.router.api.videos.test_routes import png

VERSION_1 = Path(__file__).parent / "version_1"


def chunks(server, id):
    return server.wait(server.backend.store.read(Key("default", id)))


def pieces(server, id):
    return b"".join(chunks(server, id)[FIRST_PIECE:])


def store_checkpoint(server, id, request, checkpoint):
    request.checkpoint = checkpoint
    server.deliver(request, Progress(Stage.DENOISE, 0.5))

    def is_stored():
        state = server.wait(read_video(server.backend.store, Key("default", id))).state
        return b"".join(chunks(server, id)[slice(*state.checkpoint)]) == pieces(server, id) == checkpoint

    until(is_stored, "this checkpoint alone is stored")


def until_status(server, id, status):
    until(lambda: server.videos.retrieve(id).status == status, f"it is {status}")
    return server.videos.retrieve(id)


@pytest.mark.parametrize("location", ["sqlite", "valkey"], indirect=True)
def test_another_router_answers_for_a_video_and_finishes_it_from_its_checkpoint(new_router):
    first, second = new_router(), new_router()
    first.gateway.script = second.gateway.script = silent
    id = first.videos.create(prompt="a kite", input_reference=png((64, 48))).id
    request = first.arrival()
    assert second.videos.retrieve(id).status == "queued"
    store_checkpoint(first, id, request, b"\0after two steps")
    assert until_status(second, id, "in_progress").progress == 45
    first.wait(first.runner.app[JOBS].close(first.runner.app))

    resumed = second.arrival()
    assert (resumed.work, resumed.fingerprint) == (replace(request.work, checkpoint=request.checkpoint), "original")
    second.deliver(resumed, Progress(Stage.DENOISE, 0.25))
    assert first.videos.retrieve(id).progress == 45
    second.deliver(resumed, video := film(request.work), End(Outcome.STOP))
    until_status(first, id, "completed")
    assert first.videos.download_content(id).content == video.file
    assert (pieces(first, id), chunks(first, id)[Place.IMAGE]) == (video.file, b"")


@pytest.mark.parametrize("location", ["sqlite", "valkey"], indirect=True)
def test_a_checkpoint_is_stored_in_pieces_and_outlasts_a_router_that_dies_in_the_next(new_router, monkeypatch):
    monkeypatch.setattr("router.api.videos.job.STORING_SHARE", math.inf)
    first, second = new_router(), new_router()
    first.gateway.script = silent
    id, request = first.videos.create(prompt="a kite").id, first.arrival()
    for checkpoint in (b"1" * (PIECE_BYTES + 1), b"2" * (PIECE_BYTES + 2), b"3" * (PIECE_BYTES + 3)):
        store_checkpoint(first, id, request, checkpoint)
    write = first.backend.store.write

    async def hang_at_the_last_piece(key, holder, chunks, *lease):
        return await (asyncio.Future() if b"last" in chunks.values() else write(key, holder, chunks, *lease))

    first.backend.store.write, request.checkpoint = hang_at_the_last_piece, b"4" * PIECE_BYTES + b"last"
    first.deliver(request, Progress(Stage.DENOISE, 0.75))
    until(lambda: b"4" in pieces(second, id), "a half is stored")
    first.wait(first.runner.app[JOBS].close(first.runner.app))

    assert second.arrival().work.checkpoint == checkpoint
    until_status(second, id, "completed")
    assert pieces(second, id) == second.videos.download_content(id).content


def test_a_video_goes_on_with_the_adapter_that_it_began_with(new_router):
    first, second = new_router(), new_router()
    for server, digest in ((first, "old"), (second, "new")):
        server.gateway.served["ink"] = replace(server.gateway.served["film"], name="ink", lora=digest, parent="film")
    first.gateway.script = silent
    id = first.videos.create(prompt="a kite", model="ink").id
    assert first.arrival().work.lora == "old"
    first.wait(first.runner.app[JOBS].close(first.runner.app))
    assert second.arrival().work.lora == "old"
    assert until_status(second, id, "completed").model == "ink"


def test_checkpoints_leave_a_tenant_room_for_its_finished_videos_and_for_new_ones(new_router):
    server = new_router(room=400_000)
    finished = until_status(server, server.videos.create(prompt="a").id, "completed").id
    server.arrival()
    server.gateway.script = silent

    def checkpointed():
        id, request = server.videos.create(prompt="a").id, server.arrival()
        request.checkpoint = bytes(90_000)
        server.deliver(request, Progress(Stage.DENOISE, 0.5))
        until_status(server, id, "in_progress")
        return id, request

    running = [checkpointed() for _ in range(6)]
    assert [len(pieces(server, id)) for id, _ in running] == [90_000, 0, 0, 0, 0, 0]
    for id, request in running:
        server.deliver(request, film(request.work), End(Outcome.STOP))
        until_status(server, id, "completed")
    id, _ = checkpointed()
    until(lambda: pieces(server, id), "there is room again")
    assert server.videos.retrieve(finished).status == "completed"


def test_a_video_that_its_ranks_refuse_fails_with_their_reason(new_router):
    server = new_router()
    server.gateway.script = lambda request: [End(Outcome.INVALID, "the video overflowed")]
    error = until_status(server, server.videos.create(prompt="a").id, "failed").error
    assert (error.code, error.message) == ("invalid_request", "the video overflowed")


def test_version_1_opens_and_its_job_is_finished(location, new_router):
    """The store holds a finished video, and one whose router died."""
    with closing(sqlite3.connect(location)) as db:
        db.executescript((VERSION_1 / "store.sql").read_text())
    server, (begun, finished) = new_router(), json.loads((VERSION_1 / "videos.json").read_text())
    assert server.videos.retrieve(finished["id"]).to_dict() == finished
    assert server.videos.download_content(finished["id"]).content == b"an MP4"
    work = server.arrival().work
    assert (work.prompt, work.seed, work.frames, work.checkpoint) == ("a kite", begun["seed"], 17, b"half way")
    until_status(server, begun["id"], "completed")
