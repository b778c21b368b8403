"""One sequence's token events, read as text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from gemma_engine.spec import FinishReason, Request, TokenEvent
from gemma_engine.text import TextStream, Tokenizer
from serve_app.api.errors import ApiError


class Choice(ABC):
    """Gathers what has been read until a route's subclass renders it: each event if streamed, else once."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self.index = index
        self.request = request
        self.finish_reason: FinishReason | None = None
        self.completion_tokens = 0
        self.cached_tokens = 0
        self._stream = TextStream(tokenizer, stop)
        self._unsent: list[str] = []

    @property
    def has_news(self) -> bool:
        return bool(self.finish_reason) or any(self._unsent)

    def read(self, event: TokenEvent) -> None:
        """A stop string ends the reply at its token, however many more the event holds."""
        self.cached_tokens = max(self.cached_tokens, event.cached_tokens)
        for position, token in enumerate(event.tokens, 1):
            self.completion_tokens += 1
            if not (event.finish_reason == "stop" and position == len(event.tokens)):
                self._unsent.append(self._stream.push(token))
            if self._stream.stopped:
                self.finish_reason = "stop"
                return
        if event.finish_reason == "error":
            raise ApiError(500, event.error or "generation failed", code="generation_failed")
        if event.finish_reason:
            self._unsent.append(self._stream.flush())
            self.finish_reason = event.finish_reason

    @abstractmethod
    def render(self, streamed: bool) -> dict[str, Any]:
        """An entry of `choices`, holding all that has not been rendered before."""

    def _take_text(self) -> str:
        text, self._unsent = "".join(self._unsent), []
        return text
