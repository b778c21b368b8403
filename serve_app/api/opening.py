"""A stream that must open before its model has been loaded, and so before its request can be checked."""

import asyncio

from starlette.types import Message, Scope, Send

from serve_app.api import ollama
from serve_app.api.core import generating
from serve_app.api.errors import route_of
from serve_app.api.ollama.reply import OllamaTranslator


class Opening:
    """A route answers through `send` as usual. If the stream is open by then, a refusal becomes its event."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self.is_for_stream = False
        self.is_waiting = False
        self.awaits_answer = False  # its headers have gone, and the route has not begun
        self._is_lines = route_of(scope).startswith(f"{ollama.PATH}/")  # of JSON. The others send events
        self._send = send
        self._is_refusal = False
        self._speak_at: float | None = None

    async def keep_alive_until(self, news: asyncio.Future[None]) -> None:
        self.is_waiting = True
        try:
            while not news.done():
                await asyncio.wait([news], timeout=self._silence_left())
                if not news.done():
                    await self._keep_alive()
        finally:
            self.is_waiting = False

    async def send(self, message: Message) -> None:
        if self.awaits_answer:
            self.awaits_answer = False
            self._is_refusal = message["status"] != 200
        elif self._is_refusal:
            event = b"%b\n" if self._is_lines else b"event: error\ndata: %b\n\n"
            await self._send({**message, "body": event % message["body"]})
        else:
            await self._send(message)

    def _silence_left(self) -> float | None:
        now = asyncio.get_running_loop().time()
        self._speak_at = self._speak_at or now + generating.KEEP_ALIVE_S
        return self._speak_at - now if self.is_for_stream else None

    async def _keep_alive(self) -> None:
        if not self.awaits_answer:
            self.awaits_answer = True
            kind = OllamaTranslator.stream_type if self._is_lines else generating.SERVER_SENT
            await generating.open_stream(self._send, kind)
        # Some of Ollama's clients fail on an empty line, but JSON may begin with spaces.
        await generating.send_part(self._send, b" " if self._is_lines else b": loading the model\n\n")
        self._speak_at = None
