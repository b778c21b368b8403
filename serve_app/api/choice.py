"""One entry of a reply's `choices`."""

from abc import ABC, abstractmethod
from typing import Any

from gemma_engine.text import Tokenizer, Transcript
from gemma_engine.types import Column, FinishReason, Request, TokenEvent
from serve_app.api.errors import ApiError
from serve_app.api.lens.columns import render_column
from serve_app.api.schemas import GenerationBody


class Choice(ABC):
    """Gathers what has been read until a route's subclass renders it: each event if streamed, else once."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer, body: GenerationBody) -> None:
        self.index = index
        self.request = request
        self.cached_tokens = 0
        self._tokenizer = tokenizer
        self._lens = body.lens
        self._transcript = Transcript(tokenizer, body.stop)
        self._columns: list[Column] = []
        self._unsent: list[str] = []

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._transcript.finish_reason

    @property
    def completion_tokens(self) -> int:
        return len(self._transcript.tokens)

    @property
    def unsent_columns(self) -> int:
        return len(self._columns)

    @property
    def has_news(self) -> bool:
        return bool(self.finish_reason) or any(self._unsent) or bool(self._columns)

    def read(self, event: TokenEvent) -> None:
        self.cached_tokens = max(self.cached_tokens, event.cached_tokens)
        self._columns += event.columns
        self._unsent.append(self._transcript.read(event))
        if self.finish_reason == "error":
            raise ApiError(500, event.error or "generation failed", code="generation_failed")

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
