"""An id for every request, in a header and in the log. Nothing else that the client sent is logged."""

import logging
import re
import time
import traceback
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.errors import error_response

logger = logging.getLogger("ray.serve")

_PLAIN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class RequestLog:
    """Serve's proxy adds the header by itself, so `adds_header` is for when there is no proxy."""

    def __init__(self, app: ASGIApp, adds_header: bool) -> None:
        self._app = app
        self._adds_header = adds_header

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex
        scope.setdefault("state", {})["request_id"] = request_id
        started = time.monotonic()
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
        except Exception as error:
            # Where it happened, but not its message, which may quote a prompt.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("request %s: %s\n%s", request_id, type(error).__name__, frames)
            if status == "unanswered":
                await error_response(error, scope)(scope, receive, send_with_id)
        finally:
            if scope["method"] == "POST":
                route = getattr(scope.get("route"), "path", "(no route)")
                logger.info(
                    "request %s: %s %s in %.3f s", request_id, route, status, time.monotonic() - started
                )
