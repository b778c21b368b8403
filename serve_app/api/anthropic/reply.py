"""A reply as a message's content blocks, whole or as events."""

import json
import uuid
from collections.abc import Iterator

from serve_app.api.anthropic.errors import error_body
from serve_app.api.core.blocks import Block, BlockTranslator, Payload
from serve_app.api.core.errors import ApiError
from serve_app.api.core.events import Progress, Usage

SIGNATURE = "unsigned"  # clients drop thinking that has none
# For each kind of block: the type of its deltas, and the key of their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageTranslator(BlockTranslator):
    def __init__(self, model: str, is_clamped: bool) -> None:
        """`is_clamped` says that the context leaves fewer tokens than were asked for."""
        super().__init__()
        self._head: Payload = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._head |= {"model": model, "container": None, "stop_details": None}
        self._is_clamped = is_clamped

    def start(self, usage: Usage) -> bytes:
        """How much was cached is not known yet, so `message_delta` gives all of the usage again."""
        message: Payload = self._head | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }
        return self._send([{"type": "message_start", "message": message}])

    def keep_alive(self) -> bytes:
        return self._send([{"type": "ping"}])

    def reading(self, index: int, field: Payload) -> bytes:
        return self._send([{"type": "ping", **field}])

    def stream_error(self, error: ApiError) -> bytes:
        return self._send([error_body(error)])

    def _opened(self, block: Block) -> Iterator[Payload]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _grown(self, block: Block, text: str) -> Iterator[Payload]:
        type, key = _DELTAS[block.kind]
        yield _delta(block, {"type": type, key: text})

    def _closed(self, block: Block) -> Iterator[Payload]:
        if block.kind == "thinking":
            yield _delta(block, {"type": "signature_delta", "signature": SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def _ended(self, progress: Progress) -> Iterator[Payload]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": _usage(progress.usage)}
        yield {"type": "message_stop"}

    def _reply(self, progress: Progress) -> Payload:
        content = list(map(_content, self._blocks))
        return self._head | {
            "content": content,
            **self._stop(),
            "usage": _usage(progress.usage),
            "system_fingerprint": progress.fingerprint,
        }

    def _stop(self) -> Payload:
        assert self._end
        string = self._end.stop_string if self._end.reason == "stop" else None
        reasons = {
            "stop": "stop_sequence" if string else "end_turn",
            "tool_calls": "tool_use",
            "length": "model_context_window_exceeded" if self._is_clamped else "max_tokens",
        }
        return {"stop_reason": reasons[self._end.reason], "stop_sequence": string, **self._end.extensions}


def _content(block: Block) -> Payload:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if block.text else ""}
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.name,
        "input": json.loads(block.text or "{}"),
        "caller": {"type": "direct"},
    }


def _delta(block: Block, delta: Payload) -> Payload:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(usage: Usage) -> Payload:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.thinking_tokens or 0},
        **dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier")),
        **usage.extensions,
    }
