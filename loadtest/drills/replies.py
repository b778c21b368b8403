"""A reply in any of the protocols, as a text that is the same wherever its stream was cut into chunks."""

import json
from collections.abc import Iterator
from typing import Any

from loadtest.drills.mix import EMBEDDINGS, OLLAMA, Json

FAILED = "(failed"
_ENDS = ("[DONE]", "message_stop", "response.completed", "response.incomplete", "transcript.text.done")


def reply_of(route: str, status: int, text: str) -> str:
    """It starts with `FAILED` unless it came whole."""
    if status != 200 or (events := _events(route, text)) is None:
        return f"{FAILED} with {status}: {text[-400:]})"
    parts: Json = {}
    for event in events:
        for name, piece in _pieces(event):
            parts[name] = _joined(parts.get(name), piece)
    return json.dumps(parts, sort_keys=True)


def has_thought_and_answer(reply: str) -> bool:
    """Of a chat."""
    delta = {} if reply.startswith(FAILED) else json.loads(reply)["choice 0"]["delta"]
    return bool(delta.get("reasoning_content") and delta.get("content"))


def _events(route: str, text: str) -> list[Json] | None:
    """None if the stream broke off."""
    if route == EMBEDDINGS:
        return [json.loads(text)]
    lines = text.rstrip("\n").split("\n")
    if route == OLLAMA:
        events = [json.loads(line) for line in lines if line]
        return events if events and events[-1].get("done") else None
    payloads = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    is_whole = payloads and any(end in payloads[-1] for end in _ENDS)
    return list(map(json.loads, payloads[:-1])) if is_whole else None


def _pieces(event: Json) -> Iterator[tuple[str, Any]]:
    """What an event adds to each part of a reply."""
    for choice in event.get("choices", ()):
        yield f"choice {choice.pop('index')}", choice
    if delta := event.get("delta"):
        if isinstance(delta, dict):  # Anthropic's repeats its type
            delta.pop("type", None)
        yield f"{event['type']} {event.get('index', event.get('output_index'))}", delta
    if "done" in event:  # Ollama's, which repeats its role
        del event["message"]["role"]
        yield "message", {name: event.get(name) for name in ("message", "logprobs", "done_reason")}
    if "data" in event:
        yield "embeddings", event["data"]


def _joined(earlier: Any, later: Any) -> Any:
    if earlier is None or later is None:
        return later if earlier is None else earlier
    if isinstance(earlier, dict):
        return {key: _joined(earlier.get(key), later.get(key)) for key in earlier | later}
    return earlier + later
