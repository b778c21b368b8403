"""Calls to the HTTP API, and whose fault each failure is."""

import asyncio
import json
import random
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import aiohttp

from serve_app.batch.errors import JobError, RowError
from serve_app.batch.files import reading
from serve_app.batch.recipe import CHAT, COMPLETIONS, DECISIONS, EMBEDDINGS, TRANSCRIPTIONS, Recipe

PAUSES_S = (0.25, 0.5, 1, 2, 4, 8, 16)  # between tries, while the service fails
SILENCE_S = 30  # after which a service is asked whether it lives
HEALTH_TIMEOUT_S = 30  # for it to say so

_TRANSIENT = (502, 503, 504)
_BROKEN = (aiohttp.ClientError, TimeoutError)
_MAX_BACKOFF_S = 60


@dataclass(frozen=True)
class Response:
    status: int
    body: dict[str, Any]
    request_id: str | None = None
    retry_after: str = ""

    @property
    def error(self) -> dict[str, str]:
        given = self.body.get("error")
        given = given if isinstance(given, dict) else {}
        return {
            "code": str(given.get("code") or f"http_{self.status}"),
            "message": str(given.get("message") or f"HTTP {self.status}"),
        }


class Service:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            headers=self._headers,
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_probed_socket),
            timeout=aiohttp.ClientTimeout(sock_connect=10),  # a request's deadline is the service's to set
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def choose_model(self, wanted: str | None) -> dict[str, Any]:
        """Its entry in /v1/models."""
        try:
            async with asyncio.timeout(30):
                response = await self._call("/v1/models")
        except _BROKEN as error:
            raise JobError(f"cannot reach {self.url} ({str(error) or 'no answer'}): check --url") from None
        self._check(response)
        try:
            models = {model["id"]: model for model in response.body["data"]}
            bases = [name for name, model in models.items() if not model.get("parent")]
        except (KeyError, TypeError):
            raise JobError(f"{self.url}/v1/models gives no list of models: check --url") from None
        if wanted in models or (wanted is None and len(bases) == 1):
            return models[wanted or bases[0]]
        raise JobError(f"{self.url} serves {', '.join(models)}: choose with --model")

    async def find_route(self, model: str, recipe: Recipe) -> str:
        """Ask for one token, which also finds settings that would fail every row."""
        common = {"model": model, "max_tokens": 1}
        if recipe.choices:
            if (
                response := await self.post(DECISIONS, recipe.decision("Hi") | {"model": model})
            ).status == 400:
                raise JobError(f"the service refuses --choices: {response.error['message']}")
            return DECISIONS
        recipe = Recipe(system=recipe.system, schema=recipe.schema, sampling=recipe.sampling)
        greeting = {"messages": [{"role": "user", "content": "Hi"}]}
        response = await self.post(CHAT, recipe.complete(common | greeting))
        if response.error["code"] == "wrong_task":
            if DECISIONS in response.error["message"]:
                raise JobError(f"{model} only chooses among options: give them with --choices")
            if "/v1/rerank" in response.error["message"]:
                raise JobError(f"{model} is a reranker, which a job cannot use: choose another --model")
            if recipe.system or recipe.schema is not None:
                raise JobError(f"{model} is an embedding model, which has no use for --system or --schema")
            return EMBEDDINGS
        chats = response.error["code"] != "no_chat_template"
        if not chats:
            response = await self.post(COMPLETIONS, recipe.complete(common | {"prompt": "Hi"}))
        if response.status == 400:
            raise JobError(
                f"the service refuses --schema, --system or a sampling flag: {response.error['message']}"
            )
        return CHAT if chats else COMPLETIONS

    async def post(self, route: str, body: dict[str, Any]) -> Response:
        """The service's last word on this request. Raises JobError if no request would fare better."""
        pauses = iter(PAUSES_S)
        while True:
            try:
                response = await self._call_while_alive(route, body)
            except _BROKEN:
                response = None
            if response and response.status == 429:
                await _pause(_seconds(response.retry_after))
            elif response and response.status not in _TRANSIENT:
                self._check(response)
                return response
            elif (pause := next(pauses, None)) is not None:
                await _pause(pause)
            elif not await self._is_healthy():
                raise JobError(f"{self.url} is down: run the same command again when it is back")
            elif response:
                return response
            else:
                raise RowError("the connection broke on every try", "connection_failed")

    async def _call_while_alive(self, route: str, body: dict[str, Any]) -> Response:
        """A reply may rightly take an hour, so silence does not tell a busy service from a frozen one."""
        call = asyncio.create_task(self._call(route, body))
        try:
            while not (await asyncio.wait([call], timeout=SILENCE_S))[0]:
                with suppress(aiohttp.ClientError):  # one that is draining refuses, and will yet answer
                    await asyncio.wait_for(self._call("/health"), HEALTH_TIMEOUT_S)
            return call.result()
        finally:
            call.cancel()

    async def _call(self, route: str, body: dict[str, Any] | None = None) -> Response:
        method = "GET" if body is None else "POST"
        sent: dict[str, Any] = {"data": _form(body)} if body and route == TRANSCRIPTIONS else {"json": body}
        async with self._http.request(method, self.url + route, allow_redirects=False, **sent) as reply:
            try:
                content = json.loads(await reply.read())
            except ValueError:
                content = None
            return Response(
                reply.status,
                content if isinstance(content, dict) else {},
                reply.headers.get("x-request-id"),
                reply.headers.get("retry-after", ""),
            )

    def _check(self, response: Response) -> None:
        if response.status == 401:
            raise JobError(f"{self.url} wants a valid key: give --api-key, or set GEMMA_SERVE_API_KEY")
        if response.status == 403:
            raise JobError(f"{self.url} refuses this client: {response.error['message']}")
        if response.status == 404:
            raise JobError(f"{self.url} says: {response.error['message']}. Check --url and --model")
        if response.status < 400 and (response.status != 200 or not response.body):
            raise JobError(
                f"{self.url} does not answer as the API does (HTTP {response.status}): check --url"
            )

    async def _is_healthy(self) -> bool:
        try:
            async with asyncio.timeout(HEALTH_TIMEOUT_S):
                return (await self._call("/health")).status == 200
        except _BROKEN:
            return False


def _form(fields: dict[str, Any]) -> aiohttp.FormData:
    """A file is read as it is sent, and closed afterwards."""
    form = aiohttp.FormData()
    for name, value in fields.items():
        if isinstance(value, Path):
            with reading(value):
                form.add_field(name, value.open("rb"), filename="recording")
        else:
            form.add_field(name, str(value))
    return form


def _probed_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """One that breaks once its far end is gone, though other hosts behind that address still answer."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 3)):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return sock


def _seconds(retry_after: str) -> float:
    try:
        return min(_MAX_BACKOFF_S, max(0.05, float(retry_after)))
    except ValueError:
        return 1


async def _pause(seconds: float) -> None:
    await asyncio.sleep(seconds * random.uniform(1, 1.5))  # rows refused together must not return together
