"""The HTTP API on a loopback port in the test's own loop, over fake engines."""

import io
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import aiohttp
import openai

from deployments.router.accounts import Accounts, Key
from deployments.router.listener import Listener, bind
from deployments.router.metrics import KeyMeter
from deployments.settings import Address
from serve_app.api import create_app
from serve_app.api.core.admission import Admission, Record, Resources
from tests.fake_engine import fleet_of

RESOURCES = Resources(1 << 40)


def admission():
    """For tests of what a route calls."""
    return Admission(RESOURCES, Accounts().of(Key("test")), Record("test", KeyMeter()))


def http_request():
    """As much of one as options are read from."""
    app = SimpleNamespace(state=SimpleNamespace(fleet=fleet_of()))
    return SimpleNamespace(app=app, state=SimpleNamespace(client=b""))


@dataclass
class Api:
    url: str
    http: aiohttp.ClientSession
    openai: openai.AsyncOpenAI
    listener: Listener

    def anthropic(self, **keys):
        import anthropic  # slow, and few tests need it

        return anthropic.AsyncAnthropic(base_url=self.url, max_retries=0, **(keys or {"api_key": "none"}))

    async def get(self, path):
        async with self.http.get(path) as response:
            return response.status, await response.json()

    async def post(self, path, body, key=None):
        headers = {"x-api-key": key} if key else {}
        async with self.http.post(path, data=_encoded(body), headers=headers) as response:
            return response.status, await response.json()

    async def ok(self, path, body, key=None):
        status, reply = await self.post(path, body, key)
        assert status == 200, reply
        return reply

    async def events(self, path, body, key=None):
        """The payloads of a streamed reply: dicts, and the string "[DONE]"."""
        headers = {"x-api-key": key} if key else {}
        async with self.http.post(path, json=body | {"stream": True}, headers=headers) as response:
            assert (response.status, response.content_type) == (200, "text/event-stream")
            blocks = (await response.text()).removesuffix("\n\n").split("\n\n")
        payloads = [block.partition("data: ")[2] for block in blocks if not block.startswith(":")]
        return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]


def _encoded(body):
    """As a form if it has a file."""
    if isinstance(body, dict) and isinstance(body.get("file"), bytes):
        return {name: str(value) for name, value in body.items()} | {"file": io.BytesIO(body["file"])}
    return io.BytesIO(body if isinstance(body, bytes) else json.dumps(body).encode())


def serving(*dispatchers, **settings):
    return serving_fleet(fleet_of(*dispatchers, listen={}, **settings))


@asynccontextmanager
async def serving_fleet(fleet):
    sock = bind(Address.model_construct(host="127.0.0.1", port=0))
    url = f"http://127.0.0.1:{sock.getsockname()[1]}"
    listener = Listener(create_app(fleet), sock)
    try:
        async with (
            aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(120)) as http,
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120) as client,
        ):
            yield Api(url, http, client, listener)
    finally:
        await listener.close()
