import base64
import io
import random

import av
import openai
import pytest
from msgspec.structs import replace
from PIL import Image

from adapter.results import Video
from adapter.work import Clip
from router.api.videos.record import PIECE_BYTES
from router.request import End, Outcome, Refusal
from router.settings import VideoLimits
from router.tenants.keyring import Keyring
from tests.processes import until
from tests.router.api import cards
from tests.router.api.gateway import silent
from tests.router.api.wire import send

PATH = "/v1/videos"


def png(size, colour="red"):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_the_openai_client_makes_a_video_and_gets_each_of_its_files(new_router):
    server = new_router()
    extras = {"seed": 7, "num_inference_steps": 3, "guidance_scale": 2.5, "output_compression": 50}
    video = server.videos.create_and_poll(
        prompt="a kite", size="96x32", seconds="2", extra_body=extras, poll_interval_ms=10
    )
    assert (video.status, video.progress, video.model, video.error) == ("completed", 100, "film", None)
    assert (video.prompt, video.size, video.seconds, video.seed) == ("a kite", "96x32", "2", 7)
    assert video.created_at <= video.completed_at < video.expires_at == video.created_at + 3600
    work = server.arrival().work
    assert (work.clip, work.steps, work.guidance_scale) == (Clip(33, 16, 50), 3, 2.5)
    with av.open(io.BytesIO(server.videos.download_content(video.id).content)) as file:
        assert [(frame.width, frame.height) for frame in file.decode()] == [(96, 32)] * 33
    for variant, expected in (("thumbnail", ("WEBP", (96, 32))), ("spritesheet", ("JPEG", (960, 32)))):
        still = Image.open(io.BytesIO(server.videos.download_content(video.id, variant=variant).content))
        assert (still.format, still.size) == expected
    assert server.videos.delete(video.id).deleted
    for call in (server.videos.retrieve, server.videos.delete, server.videos.download_content):
        with pytest.raises(openai.NotFoundError):
            call(video.id)


def test_a_picture_comes_as_a_file_or_as_a_data_url_and_gives_the_video_its_shape(new_router):
    server, picture = new_router(), png((100, 300))
    url = "data:image/png;base64," + base64.encodebytes(picture).decode()
    server.videos.create(prompt="a", input_reference=("a.png", picture))
    server.videos.create(prompt="a", extra_body={"input_reference": {"image_url": url}})
    for reference in (url, {"image_url": url.rstrip("=\n")}):
        assert send(server, PATH, {"prompt": "a", "input_reference": reference}).status == 200
    for _ in range(4):
        work = server.arrival().work
        assert (work.width, work.height, work.image) == (32, 96, b"\xff\0\0" * 32 * 96)


@pytest.mark.parametrize("location", ["sqlite", "valkey"], indirect=True)
def test_videos_are_listed_in_pages_even_after_one_that_is_gone(new_router):
    server = new_router()
    assert server.videos.list().data == []
    ids = [server.videos.create(prompt=str(index)).id for index in range(5)]
    assert [video.id for video in server.videos.list(limit=2)] == ids[::-1]
    page = server.videos.list(limit=2, order="asc")
    assert ([video.id for video in page.data], page.has_more) == (ids[:2], True)
    server.videos.delete(ids[1])
    assert [video.id for video in page.get_next_page()] == ids[2:]
    assert not server.videos.list(limit=4).has_more


def test_a_player_seeks_by_ranges_of_bytes(new_router):
    server, file = new_router(), random.Random(0).randbytes(2 * PIECE_BYTES + 5)
    server.gateway.script = lambda request: [Video(17, file, b"", b""), End(Outcome.STOP)]
    path = f"{PATH}/{server.videos.create_and_poll(prompt='a', poll_interval_ms=10).id}/content"
    size, edge = len(file), PIECE_BYTES
    for asked, start, stop in (("0-", 0, size), (f"{edge - 1}-{edge}", edge - 1, edge + 1), ("-9", size - 9, size)):
        reply = send(server, path, headers={"Range": f"bytes={asked}"})
        assert (reply.status, reply.body == file[start:stop]) == (206, True)
        assert reply.headers["Content-Range"] == f"bytes {start}-{stop - 1}/{size}"
    beyond = send(server, path, headers={"Range": f"bytes={size}-"})
    assert (beyond.status, beyond.headers["Content-Range"]) == (416, f"bytes */{size}")
    whole, head = send(server, path, headers={"Range": "bytes=0-1,5-9"}), send(server, path, method="HEAD")
    assert (whole.status, whole.body == file, whole.headers["Content-Type"]) == (200, True, "video/mp4")
    assert (head.headers["Content-Length"], head.headers["Accept-Ranges"]) == (str(size), "bytes")


def test_a_video_is_its_tenants_alone_and_counts_as_its_request_while_it_runs(new_router):
    keyring = Keyring(has_file=True)
    keyring.load(b"tenants:\n  ann: {keys: ann-key, max_requests: 1}\n  bob: {keys: bob-key}\n")
    server, ann, bob = new_router(keyring=keyring), {"x-api-key": "ann-key"}, {"x-api-key": "bob-key"}
    server.gateway.script = silent
    path = f"{PATH}/{send(server, PATH, {'prompt': 'a'}, ann).json['id']}"
    request = server.arrival()
    calls = [(path, "GET"), (f"{path}/content", "GET"), (path, "DELETE")]
    assert [send(server, each, headers=bob, method=method).status for each, method in calls] == [404] * 3
    assert send(server, PATH, headers=bob).json["data"] == [] and send(server, path).status == 401
    assert send(server, PATH, {"prompt": "b"}, ann).status == 429
    assert send(server, f"{path}/content", headers=ann).error["code"] == "video_not_ready"
    assert send(server, path, headers=ann, method="DELETE").status == 200
    assert server.closed() == (request, Outcome.CANCELLED)


def test_a_video_expires(new_router):
    server = new_router(seconds=0.2)
    id = server.videos.create(prompt="a").id
    until(lambda: send(server, f"{PATH}/{id}").status == 404, "it has expired")
    assert server.videos.list().data == []


def test_bad_fields_are_refused_by_name_before_anything_is_stored(new_router):
    server = new_router(videos=VideoLimits(frames=65, pixels=128 * 128 * 17, steps=10))
    for fields, param, words in [
        ({"num_frames": 16}, "num_frames", "Give 13 or 17"),
        ({"num_frames": 69}, "num_frames", "limit is 65"),
        ({"seconds": "12"}, "seconds", "193 frames"),
        ({"seconds": "four"}, "seconds", "not valid"),
        ({"seconds": "nan"}, "seconds", "not valid"),
        ({"fps": 0}, "fps", "can't be 0"),
        ({"size": "128x144"}, "size", "limit is 278528"),
        ({"size": "72x72"}, "size", "multiple of 16"),
        ({"num_inference_steps": 11}, "num_inference_steps", "limit is 10"),
        ({"guidance_scale_2": 3}, "guidance_scale_2", "not supported"),
        ({"input_reference": {"file_id": "file-1"}}, "input_reference", "data URL"),
        ({"input_reference": "data:image/png;base64,AAAA"}, "input_reference", "not a whole PNG"),
        ({"input_reference": "data:image/png;base64,é"}, "input_reference", "base64"),
        ({"input_reference": "http://127.0.0.1/a.png"}, "input_reference", "--allowed-media-domains"),
        ({"model": "painter"}, "model", "no video model"),
    ]:
        reply = send(server, PATH, {"prompt": "a"} | fields)
        assert (reply.status, reply.error["param"]) == (400, param) and words in reply.error["message"], fields
    server.gateway.refusal = Refusal(Outcome.OVERLOADED, "The queue is full.")
    assert send(server, PATH, {"prompt": "a"}).status == 429
    assert server.videos.list().data == [] and not server.gateway.requests
    animator = new_router(replace(cards.ANIMATOR, needs_image=True))
    assert send(animator, PATH, {"prompt": "a"}).error["param"] == "input_reference"


def test_a_video_model_is_listed_as_one_and_draws_no_images(new_router):
    server = new_router()
    assert send(server, "/v1/models/film").json["kind"] == "video"
    assert send(server, "/v1/images/generations", {"prompt": "a", "model": "film"}).status == 400
    assert send(server, "/v1/images/generations", {"prompt": "a"}).status == 200


def test_a_sliver_of_a_picture_still_gives_a_size(new_router):
    videos = new_router().videos
    sizes = [videos.create(prompt="a", input_reference=png(size)).size for size in ((1, 20_000), (20_000, 1))]
    assert sizes == ["16x4080", "4080x16"]
