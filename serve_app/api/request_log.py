"""An id for every request, and a line in the log for every POST. No text that the client sent is logged."""

import asyncio
import logging
import re
import time
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.router.metrics import KeyMeter
from gemma_engine.errors import trace_without_message
from serve_app.api.core.admission import Record
from serve_app.api.core.errors import EXPECTED, as_api_error
from serve_app.api.errors import error_response, route_of

logger = logging.getLogger(__name__)

_PLAIN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class RequestLog:
    """Serve's proxy adds the header by itself, so `adds_header` is for when there is no proxy."""

    def __init__(self, app: ASGIApp, meter: KeyMeter, adds_header: bool) -> None:
        self._app = app
        self._meter = meter
        self._adds_header = adds_header

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex
        record = scope.setdefault("state", {})["record"] = Record(request_id, self._meter)
        status = "unanswered"

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if self._adds_header:
                    message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except asyncio.CancelledError:  # which is how Serve's proxy tells that the client has left
            record.refuse("client_left")
            raise
        except Exception as error:
            if not isinstance(error, EXPECTED):
                logger.error("request %s: %s", request_id, trace_without_message(error))
            if status == "unanswered":
                await error_response(error, scope)(scope, receive, send_with_id)
            else:
                record.refuse(as_api_error(error).reason)
        finally:
            if scope["method"] == "POST":
                _log(scope, record, status)


def _log(scope: Scope, record: Record, status: int | str) -> None:
    route = route_of(scope) if route_of(scope) in scope["app"].openapi()["paths"] else "(no route)"
    seconds = round(time.monotonic() - record.arrived_at, 3)
    fields = record.fields()
    summary = " ".join(
        f"{name}={value:.3f}" if isinstance(value, float) else f"{name}={value}"
        for name, value in fields.items()
    )
    fields |= {"request_id": record.request_id, "route": route, "status": status, "seconds": seconds}
    logger.info(
        "request %s: %s %s in %.3f s, %s",
        record.request_id,
        route,
        status,
        seconds,
        summary,
        extra={"fields": fields},
    )
