"""Whom a service with no API key answers."""

import asyncio
import json
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from serve_app.api import create_app
from serve_app.api.keyring import KEY_VARIABLE
from tests.fake_engine import fake_dispatcher, fleet_of
from tests.serve_app.api.client import serving
from tests.serve_app.playground.browser import browser_page, needs_chromium

BODY = {"prompt": "a", "max_tokens": 1}
OURS, THEIRS = "192.0.2.1", "192.0.2.2"  # only ever named in a scope: nothing is sent to them


@pytest.fixture
async def ask(engine):
    """Calls the application as a server would, for a connection between any two addresses."""
    async with fake_dispatcher(engine) as (dispatcher, _):

        async def ask(client="127.0.0.1", server="127.0.0.1", path="/v1/models", settings=None, **headers):
            app = create_app(fleet_of(dispatcher, **settings or {}))
            headers = {"host": f"[{server}]:8000" if ":" in server else f"{server}:8000"} | headers
            scope = {
                "type": "http",
                "method": "GET",
                "path": path,
                "query_string": b"",
                "client": (client, 50000),
                "server": (server, 8000),
                "headers": [
                    (name.replace("_", "-").encode(), text.encode()) for name, text in headers.items()
                ],
            }
            sent = asyncio.Queue()
            await app(scope, asyncio.Queue().get, sent.put)
            return sent.get_nowait()["status"], sent.get_nowait()["body"].decode()

        yield ask


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"client": "::1", "server": "::1"},
        {"client": "::ffff:127.0.0.1", "server": "::ffff:127.0.0.1"},
        {"client": OURS, "server": OURS},
        {"host": "LocalHost:9000"},  # through a tunnel of ssh's
        {"host": "gemma.localhost."},
        {"host": "0.0.0.0:8000"},
        {"host": socket.gethostname()},
        {"origin": "http://127.0.0.1:8000"},
        {"origin": "https://app.test", "settings": {"cors_origins": ["https://App.test/"]}},
        {"origin": "null", "settings": {"cors_origins": ["*"]}},
    ],
)
async def test_its_own_machine_is_answered(ask, case):
    assert (await ask(**case))[0] == 200


@pytest.mark.parametrize("stranger", [{"client": THEIRS, "server": OURS}, {"host": "rebound.test"}])
async def test_a_stranger_learns_that_it_is_healthy_but_not_what_it_serves(ask, stranger):
    assert await ask(path="/health", **stranger) == (200, '{"status":"ok","replicas":{}}')
    assert await ask(path="/health") == (200, '{"status":"ok","replicas":{"fake":1}}')


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ({"client": THEIRS, "server": OURS}, "another machine"),
        ({"client": THEIRS, "server": OURS, "host": "localhost", "path": "/metrics"}, "another machine"),
        ({"client": THEIRS, "server": OURS, "path": "/"}, "another machine"),
        ({"x_forwarded_for": "127.0.0.1"}, "through a proxy"),
        ({"forwarded": f"for={THEIRS}"}, "through a proxy"),
        ({"host": "gemma.test", "origin": "http://gemma.test"}, "addressed to 'gemma.test'"),
        ({"host": "localhost.gemma.test"}, "addressed to"),
        ({"host": OURS}, "addressed to"),  # a port that was forwarded to loopback
        ({"host": "[::1"}, "addressed to"),
    ],
)
async def test_others_need_a_key_or_no_auth(ask, monkeypatch, case, cause):
    status, body = await ask(**case)
    assert status == 403
    assert all(words in body for words in (cause, "--api-key-file", "--no-auth"))
    assert (await ask(**case, settings={"no_auth": True}))[0] == 200
    monkeypatch.setenv(KEY_VARIABLE, "key")
    assert (await ask(**case, x_api_key="key"))[0] == 200


@pytest.mark.parametrize(
    "origin", ["http://127.0.0.1:8001", "http://localhost:8000", "https://a.test", "null"]
)
@pytest.mark.parametrize("settings", [{}, {"no_auth": True}])
async def test_another_page_is_refused_even_with_no_auth(ask, origin, settings):
    status, body = await ask(origin=origin, settings=settings)
    assert (status, "--cors-origins" in body) == (403, True)


async def test_a_refusal_has_the_shape_of_its_protocol(ask):
    _, body = await ask(path="/v1/messages", host="gemma.test")
    assert json.loads(body)["error"]["type"] == "permission_error"


async def test_no_auth_beside_a_key_is_a_contradiction(ask, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "key")
    with pytest.raises(ValueError, match=f"--no-auth asks for no API key, but {KEY_VARIABLE} has one"):
        await ask(settings={"no_auth": True})


POST = """async ([url, body, mode]) => {
  const reply = await fetch(url, { method: "POST", body: JSON.stringify(body), mode });
  return [reply.status, await reply.text()];
}"""


@needs_chromium
async def test_in_a_browser_only_a_listed_page_can_use_it(engine):
    async def blank(_):
        return web.Response(text="<p>Another site", content_type="text/html")

    site = web.Application()
    site.router.add_get("/", blank)
    async with (
        TestServer(site, host="127.0.0.1") as other,
        fake_dispatcher(engine) as (dispatcher, _),
        serving(dispatcher) as api,
        serving(dispatcher, cors_origins=[str(other.make_url("/"))]) as welcoming,
        browser_page("MAP rebound.test 127.0.0.1") as page,
    ):
        await page.goto(str(other.make_url("/")))
        await page.evaluate(POST, [f"{api.url}/v1/completions", BODY, "no-cors"])
        assert not engine.requests
        assert (await page.evaluate(POST, [f"{welcoming.url}/v1/completions", BODY, "cors"]))[0] == 200

        # A site whose name has come to mean this machine. To the browser, the service is then its own.
        await page.goto(api.url.replace("127.0.0.1", "rebound.test") + "/health")
        status, reply = await page.evaluate(POST, ["/v1/completions", BODY, "cors"])
        assert (status, "--no-auth" in reply, len(engine.requests)) == (403, True, 1)
