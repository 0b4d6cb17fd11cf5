"""Pictures' URLs. Every host here, listed or not, is a server that the test starts on loopback."""

import asyncio
import base64
from contextlib import asynccontextmanager
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from yarl import URL

from baton.options.clients import ClientOptions
from node.settings import StartupError
from router import limits
from router.api.pictures import urls
from router.errors import ApiError
from router.generate.conversation import PicturePart

FILE = bytes(range(256))
ENCODED = base64.b64encode(FILE).decode()


def part(url):
    return PicturePart(url=str(url), path="here")


@asynccontextmanager
async def host(file=FILE):
    async def answer(request):
        server.asked.append(name := request.match_info["name"])
        if name == "moved":
            raise web.HTTPFound(request.query.get("to", "/moved"))
        if name in ("endless", "slow"):
            await (reply := web.StreamResponse()).prepare(request)
            while name == "endless":
                await reply.write(bytes(2**20))
            await asyncio.Event().wait()
        return web.Response(body=file, status=200 if name == "picture" else 404)

    app = web.Application()
    app.router.add_get("/{name}", answer)
    async with Server(app) as server:
        server.asked = []
        yield server


def test_only_a_listed_host_is_asked_also_after_a_redirect(monkeypatch):
    async def story():
        async with host() as listed, host() as other:
            hosts, elsewhere = (f"127.0.0.1:{listed.port}",), other.make_url("/picture")

            async def refusal(url, hosts=hosts):
                with pytest.raises(ApiError) as raised:
                    await urls.fetch(part(url), hosts)
                assert (raised.value.status, raised.value.param) == (400, "here")
                return raised.value.message

            assert await urls.fetch(part(listed.make_url("/moved?to=/picture")), hosts) == FILE
            assert "--allowed-media-domains does not list" in await refusal(elsewhere)
            assert "does not list" in await refusal(elsewhere, ())
            assert "does not list" in await refusal(elsewhere, ("127.0.0.1",))  # which means its usual ports
            assert "does not list" in await refusal(f"http://{hosts[0]}@127.0.0.1:{other.port}/picture")
            assert "redirects to a URL on" in await refusal(listed.make_url(f"/moved?to={elsewhere}"))
            assert "other than an http" in await refusal("cat.png")
            assert "is no data URL" in await refusal(ENCODED * 50)
            assert other.asked == []

            assert "redirects more than 5 times" in await refusal(listed.make_url("/moved"))
            assert "answered 404" in await refusal(listed.make_url("/gone"))
            assert "more than 20971520 bytes" in await refusal(listed.make_url("/endless"))
            monkeypatch.setattr(limits, "FETCH_SECONDS", 0.1)
            assert "took more than" in await refusal(listed.make_url("/slow"))

    asyncio.run(story())


def test_hosts_are_matched_as_operators_write_them():
    given = [" CDN.Example.test, https://files.test/", "*.pictures.test", "bücher.test:8443"]
    hosts = ClientOptions(allowed_media_domains=given).http.picture_hosts

    def allowed(url):
        try:
            urls._check(URL(url), hosts, "here", "is")  # which sends nothing
        except ApiError:
            return False
        return True

    good = ["https://cdn.example.test./a", "http://files.test", "https://a.b.pictures.test", "https://bücher.test:8443"]
    bad = ["https://cdn.example.test.evil.test", "https://mypictures.test", "https://files.test:22", "ftp://files.test"]
    assert [url for url in good + bad if allowed(url)] == good
    for wrong in ("*", "files.test/pictures", "user@files.test"):
        with pytest.raises(StartupError, match="--allowed-media-domains takes a host"):
            ClientOptions(allowed_media_domains=[wrong])


@pytest.mark.parametrize(
    "url",
    [
        f" DATA:image/jpg;BASE64,{base64.encodebytes(FILE).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(FILE).decode().rstrip('=')}",
        f"data:image/png;charset=utf-8;base64,{quote(ENCODED)}",
        f"data:image/png,{quote(FILE)}",
    ],
    ids=range(4),
)
def test_a_data_url_reads_as_tools_write_it(url, monkeypatch):
    monkeypatch.setattr(urls, "_SLICE", 7)
    assert urls.is_data(part(url)) and urls.read_data(part(url)) == FILE
