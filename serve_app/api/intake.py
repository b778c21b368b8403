"""Admits a POST by its headers, reads its body, and serves it for as long as its client stays."""

import asyncio

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.router.errors import DeadlineError
from deployments.router.fleet import Fleet
from deployments.settings import Settings
from deployments.sizing import router_bytes
from gemma_engine.system.memory import total_memory
from serve_app.api.core.admission import Admission, Resources
from serve_app.api.core.errors import ApiError
from serve_app.api.errors import error_response
from serve_app.api.opening import Opening
from serve_app.api.uploads import most_body_bytes
from serve_app.api.visit import LAST_WORDS_S, Visit


class Intake:
    def __init__(self, app: ASGIApp, fleet: Fleet, settings: Settings) -> None:
        self._app = app
        self._fleet = fleet
        self._timeout_s = settings.request_timeout_s
        self._resources = Resources(settings.router_bytes or router_bytes(total_memory()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not (key := scope["state"].get("key")):
            return await self._app(scope, receive, send)
        record = scope["state"]["record"]
        if len(self._fleet.roster.routed) == 1:  # else a refusal's model is unknown until the body is read
            (record.base_model,) = self._fleet.roster.routed
        opening = Opening(scope, send)
        try:
            with Admission(self._resources, self._fleet.accounts.of(key), record) as admission:
                scope["state"] |= {"admission": admission, "opening": opening}
                async with Visit(admission, opening).listed_in(self._fleet.requests) as visit:
                    await _upload(admission, scope, receive)
                    await self._serve(visit, scope, receive, opening.send)
        except Exception as error:
            if opening.awaits_answer:  # clients take a stream that merely closes for a success
                await error_response(error, scope)(scope, receive, opening.send)
            raise

    async def _serve(self, visit: Visit, scope: Scope, receive: Receive, send: Send) -> None:
        async def stop_when_the_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            visit.end(ClientDisconnect())

        visit.is_uploaded = True
        late = DeadlineError(f"the request was not finished within the limit of {self._timeout_s:g} s")
        visit.end(late, self._timeout_s + LAST_WORDS_S)
        watching = asyncio.create_task(stop_when_the_client_leaves())
        try:
            await self._app(scope, receive, send)
        finally:
            watching.cancel()


async def _upload(admission: Admission, scope: Scope, receive: Receive) -> None:
    limit = most_body_bytes(scope)
    held = 0

    def hold(size: int) -> None:
        nonlocal held
        if size > limit:
            raise ApiError(413, f"the body is larger than the limit of {limit >> 20} MiB")
        if size > held:
            admission.hold(size - held)
            held = size

    hold(int(Headers(scope=scope).get("content-length", 0)))
    while (message := await receive())["type"] != "http.disconnect":
        admission.body_bytes += len(message.get("body", b""))
        hold(admission.body_bytes)
        admission.body += message.get("body", b"")
        if not message.get("more_body"):
            return
    raise ClientDisconnect
