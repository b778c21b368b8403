"""One sequence's token events, read as text."""

from abc import ABC, abstractmethod
from typing import Any

from gemma_engine.spec import Column, FinishReason, Request, TokenEvent
from gemma_engine.text import TextStream, Tokenizer
from serve_app.api.errors import ApiError
from serve_app.api.lens import render_column
from serve_app.api.schemas import GenerationBody


class Choice(ABC):
    """Gathers what has been read until a route's subclass renders it: each event if streamed, else once."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer, body: GenerationBody) -> None:
        self.index = index
        self.request = request
        self.finish_reason: FinishReason | None = None
        self.completion_tokens = 0
        self.cached_tokens = 0
        self._tokenizer = tokenizer
        self._lens = body.lens
        self._stream = TextStream(tokenizer, body.stop)
        self._columns: list[Column] = []
        self._unsent: list[str] = []

    @property
    def has_news(self) -> bool:
        return bool(self.finish_reason) or any(self._unsent) or bool(self._columns)

    def read(self, event: TokenEvent) -> None:
        """A stop string ends the reply at its token, however many more the event holds."""
        self.cached_tokens = max(self.cached_tokens, event.cached_tokens)
        self._columns += event.columns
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

    def render(self, streamed: bool) -> dict[str, Any]:
        """An entry of `choices`, holding all that has not been rendered before."""
        entry = {"index": self.index, **self._take_content(streamed)}
        if self._lens and (watch := self.request.watch):
            columns, self._columns = self._columns, []
            end = len(self.request.prompt) + max(0, self.completion_tokens - 1)  # a stop string may cut it
            entry["lens"] = [
                render_column(column, watch.layers, self._lens.pinned, self._tokenizer)
                for column in columns
                if column.position < end
            ]
        return entry

    @abstractmethod
    def _take_content(self, streamed: bool) -> dict[str, Any]: ...

    def _take_text(self) -> str:
        text, self._unsent = "".join(self._unsent), []
        return text
