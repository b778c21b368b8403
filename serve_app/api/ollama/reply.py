"""A reply as Ollama's objects: one, or a line for each part of it."""

import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from serve_app.api.core.admission import Record
from serve_app.api.core.errors import ApiError
from serve_app.api.core.events import (
    CallArguments,
    CallStart,
    End,
    Event,
    Progress,
    ScoredToken,
    Text,
    Thinking,
    Usage,
)
from serve_app.api.core.generating import streamed_json
from serve_app.api.core.logprobs import chat_logprob
from serve_app.api.core.models import ServedModel
from serve_app.api.ollama.errors import error_body
from serve_app.api.ollama.schemas import OllamaBody, OllamaChatBody

Payload = dict[str, Any]


class OllamaTranslator:
    """A call's arguments are an object here, and LiteLLM joins calls that come on separate lines.

    So calls are held until the reply ends.
    """

    stream_type = b"application/x-ndjson"

    def __init__(self, model: ServedModel, body: OllamaBody, record: Record) -> None:
        self._name = body.model or model.name
        self._tokenizer = model.card.tokenizer
        self._is_chat = isinstance(body, OllamaChatBody)
        self._record = record
        self._calls: list[tuple[CallStart, list[str]]] = []  # with the pieces of their arguments

    def whole(self, progress: Progress) -> Payload:
        return self._object(progress.events[0]) | self._ending(progress)

    def start(self, usage: Usage) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return _line(self._object([]))

    def reading(self, index: int, field: Payload) -> bytes:
        return _line(self._object([]) | field)

    def stream(self, progress: Progress) -> bytes:
        """Clients take the last object for its counts alone."""
        events = progress.events.get(0, ())
        part = self._object(events)
        has_news = any(isinstance(event, Text | Thinking | ScoredToken) for event in events)
        lines = [part] if has_news or "tool_calls" in part.get("message", ()) else []
        if progress.is_last:
            lines.append(self._object([]) | self._ending(progress))
        return b"".join(map(_line, lines))

    def stream_error(self, error: ApiError) -> bytes:
        return _line(error_body(error))

    def _object(self, events: Sequence[Event]) -> Payload:
        text = "".join(event.text for event in events if isinstance(event, Text))
        scored = (event for event in events if isinstance(event, ScoredToken) and not event.is_stop)
        extras = {
            "thinking": "".join(event.text for event in events if isinstance(event, Thinking)),
            "tool_calls": self._whole_calls(events),
        }
        extras = {key: value for key, value in extras.items() if value}
        message = {"role": "assistant", "content": text, **extras}
        logprobs = [chat_logprob(self._tokenizer, each.token, each.logprob) for each in scored]
        return {
            "model": self._name,
            "created_at": datetime.now(UTC),
            **({"message": message} if self._is_chat else {"response": text, **extras}),
            **({"logprobs": logprobs} if logprobs else {}),
            "done": False,
        }

    def _whole_calls(self, events: Sequence[Event]) -> list[Payload]:
        for event in events:
            match event:
                case CallStart():
                    self._calls.append((event, []))
                case CallArguments():
                    self._calls[event.number][1].append(event.text)
                case End():
                    return [_call(*each) for each in self._calls[: event.cut_call]]
        return []

    def _ending(self, progress: Progress) -> Payload:
        end = progress.events[0][-1]
        assert isinstance(end, End)
        record = self._record
        now = time.monotonic()
        first_token_at = record.first_token_at or now
        return {
            "done": True,
            "done_reason": "length" if end.reason == "length" else "stop",
            "total_duration": nanoseconds(now - record.arrived_at),
            "load_duration": 0,
            "prompt_eval_count": progress.usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(first_token_at - record.arrived_at),
            "eval_count": progress.usage.completion_tokens,
            "eval_duration": nanoseconds(now - first_token_at),
            "system_fingerprint": progress.fingerprint,
            **end.extensions,
            **progress.usage.extensions,
        }


def _call(start: CallStart, pieces: list[str]) -> Payload:
    function = {"index": start.number, "name": start.name, "arguments": json.loads("".join(pieces))}
    return {"id": start.id, "function": function}


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))


def _line(payload: Payload) -> bytes:
    return streamed_json(payload) + b"\n"


def only_loaded(name: str, body: OllamaBody, reason: str) -> Payload:
    """For a request with nothing to answer."""
    is_chat = isinstance(body, OllamaChatBody)
    nothing: Payload = {"message": {"role": "assistant", "content": ""}} if is_chat else {"response": ""}
    ending = {"done": True, "done_reason": reason}
    return {"model": body.model or name, "created_at": datetime.now(UTC)} | nothing | ending
