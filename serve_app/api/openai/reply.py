"""The envelope that completions and chats share: `choices` and `usage`, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from serve_app.api.core.errors import ApiError
from serve_app.api.core.events import (
    CallArguments,
    CallStart,
    End,
    Event,
    LensColumn,
    Progress,
    Text,
    Thinking,
    Usage,
)
from serve_app.api.core.generating import SERVER_SENT, server_sent
from serve_app.api.core.models import ServedModel
from serve_app.api.openai.columns import render_column
from serve_app.api.openai.errors import error_body
from serve_app.api.openai.schemas import GenerationBody


class ChoicesTranslator(ABC):
    """A route's subclass says what is in one entry of `choices`."""

    stream_type = SERVER_SENT
    id_prefix: str
    object: str
    chunk_object: str
    no_content: ClassVar[dict[str, Any]]

    def __init__(self, model: ServedModel, body: GenerationBody) -> None:
        self._tokenizer = model.card.tokenizer
        self._body = body
        self._held: dict[int, list[Event]] = {}  # by choice: events that are not yet worth a chunk
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.object,
            "created": int(time.time()),
            "model": model.name,
        } | ({"workspace_off": body.workspace_off} if body.workspace_off else {})

    def whole(self, progress: Progress) -> dict[str, Any]:
        choices = [self._choice(index, events) for index, events in progress.events.items()]
        return self._envelope(progress, choices, with_usage=True)

    def start(self, usage: Usage) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        """A comment, since benchmarks take any chunk for the first token."""
        return b": keep-alive\n\n"

    def reading(self, index: int, field: dict[str, Any]) -> bytes:
        choice = {"index": index, **self.no_content, "logprobs": None, "finish_reason": None}
        return server_sent({**self._head, "choices": [choice], **field})

    def stream(self, progress: Progress) -> bytes:
        asked = self._body.stream_options
        chunks: list[dict[str, Any]] = []
        for index, events in progress.events.items():
            self._held.setdefault(index, []).extend(events)
            if self._is_news(index, self._held[index]):
                choices = [self._choice(index, run) for run in _chunks(self._held.pop(index))]
                chunks += (self._envelope(progress, [each], asked.continuous_usage_stats) for each in choices)
        if progress.is_last and asked.include_usage:
            chunks.append(self._envelope(progress, [], with_usage=True))
        return b"".join(map(server_sent, chunks)) + (b"data: [DONE]\n\n" if progress.is_last else b"")

    def stream_error(self, error: ApiError) -> bytes:
        return server_sent(error_body(error))

    @abstractmethod
    def _is_news(self, index: int, events: Sequence[Event]) -> bool: ...

    @abstractmethod
    def _content(self, index: int, events: Sequence[Event]) -> dict[str, Any]: ...

    def _choice(self, index: int, events: Sequence[Event]) -> dict[str, Any]:
        choice = {"index": index, **self._content(index, events), "finish_reason": None}
        if events and isinstance(end := events[-1], End):
            choice |= {"finish_reason": end.reason, **end.extensions}
        if self._body.lens:
            choice["lens"] = [
                render_column(each, self._tokenizer) for each in events if isinstance(each, LensColumn)
            ]
        return choice

    def _envelope(
        self, progress: Progress, choices: list[dict[str, Any]], with_usage: bool
    ) -> dict[str, Any]:
        usage = {"usage": _usage(progress.usage)} if with_usage else {}
        return {**self._head, "system_fingerprint": progress.fingerprint, "choices": choices, **usage}


def _chunks(events: Sequence[Event]) -> list[list[Event]]:
    """As OpenAI cuts them: thinking, text, a call's start, its arguments and the end each have their own.

    Some clients read only one of those from a chunk. Logprobs and columns go with what follows them.
    """
    has_ended = bool(events) and isinstance(events[-1], End)
    chunks: list[list[Event]] = []
    unplaced: list[Event] = []
    latest_kind = None
    for event in events[:-1] if has_ended else events:
        unplaced.append(event)
        if isinstance(event, Text | Thinking | CallStart | CallArguments):
            if type(event) is not latest_kind or isinstance(event, CallStart):
                chunks.append([])
            latest_kind = type(event)
            chunks[-1] += unplaced
            unplaced = []
    if chunks:
        chunks[-1] += unplaced
    elif unplaced or not has_ended:
        chunks.append(unplaced)
    return [*chunks, [events[-1]]] if has_ended else chunks


def _usage(usage: Usage) -> dict[str, Any]:
    details = {"completion_tokens_details": {"reasoning_tokens": usage.thinking_tokens}}
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        **usage.extensions,
    } | ({} if usage.thinking_tokens is None else details)
