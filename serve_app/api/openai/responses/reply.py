"""A reply as a response's output items, whole or as events."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from gemma_engine.types import Request
from serve_app.api.core.blocks import Block, BlockTranslator, Payload
from serve_app.api.core.errors import ApiError
from serve_app.api.core.events import Progress, Usage
from serve_app.api.openai.responses.schemas import ResponseBody
from serve_app.api.openai.schemas import CUSTOM_PARAMETER

# For each type of item: the prefix of its id, the stem of its events, and the key of its text.
_ITEMS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
_WOULD_FAIL_AGAIN = ("request_crashes_replica", "request_too_large")


class ResponseTranslator(BlockTranslator):
    def __init__(self, model: str, body: ResponseBody, request: Request) -> None:
        super().__init__()
        self._id = uuid.uuid4().hex
        self._numbers = count()
        self._tools = body.flat_tools
        self._opening = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage")),
            **_settings(body, request),
        }

    def start(self, usage: Usage) -> bytes:
        return self._send([_event("created", response=self._opening)]) + self.keep_alive()

    def keep_alive(self) -> bytes:
        """Codex does not count a comment as a sign of life."""
        return self._send([_event("in_progress", response=self._opening)])

    def reading(self, index: int, field: Payload) -> bytes:
        return self._send([_event("in_progress", response=self._opening, **field)])

    def stream_error(self, error: ApiError) -> bytes:
        """The official clients raise on the first of these, and Codex reads the second."""
        cause = {"code": error.code or "server_error", "message": error.message}
        # Codex sends a request five more times unless it knows the code.
        known = {"code": "invalid_prompt"} if error.code in _WOULD_FAIL_AGAIN else {}
        failed = self._opening | {"status": "failed", "error": cause | known}
        details = cause | {"param": error.param}
        return self._send(
            [
                {"type": "error", **details, "error": details | {"type": "server_error"}},
                _event("failed", response=failed),
            ]
        )

    def _send(self, events: Iterable[Payload]) -> bytes:
        return super()._send(event | {"sequence_number": next(self._numbers)} for event in events)

    def _opened(self, block: Block) -> Iterator[Payload]:
        yield _event("output_item.added", output_index=block.index, item=self._item(block, is_done=False))
        if block.kind != "call":
            yield self._within(block, "content_part.added", part=_part(block))

    def _grown(self, block: Block, text: str) -> Iterator[Payload]:
        if (type := self._type(block)) != "custom_tool_call":  # whose text is still inside JSON
            yield self._within(block, f"{_ITEMS[type][1]}.delta", delta=text)

    def _closed(self, block: Block) -> Iterator[Payload]:
        item = self._item(block)
        _, stem, key = _ITEMS[item["type"]]
        if item["type"] == "custom_tool_call":
            yield self._within(block, f"{stem}.delta", delta=item[key])
        named = {"name": item["name"]} if item["type"] == "function_call" else {}
        yield self._within(block, f"{stem}.done", **{key: item.get(key, block.text)}, **named)
        if block.kind != "call":
            yield self._within(block, "content_part.done", part=_part(block))
        yield _event("output_item.done", output_index=block.index, item=item)

    def _ended(self, progress: Progress) -> Iterator[Payload]:
        response = self._reply(progress)
        yield _event(response["status"], response=response)

    def _reply(self, progress: Progress) -> Payload:
        if self._end and self._end.reason == "length":
            ending: Payload = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
            ending |= self._end.extensions
        else:
            ending = {"status": "completed", "completed_at": int(time.time())}
        output = list(map(self._item, self._blocks))
        return (
            self._opening
            | ending
            | {"output": output, "usage": _usage(progress.usage), "system_fingerprint": progress.fingerprint}
        )

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        return "custom_tool_call" if self._tools[block.name][1].type == "custom" else "function_call"

    def _item_id(self, block: Block) -> str:
        return f"{_ITEMS[self._type(block)][0]}_{self._id}{block.index}"

    def _item(self, block: Block, is_done: bool = True) -> Payload:
        status = "in_progress"
        if is_done:
            status = "incomplete" if block.is_cut else "completed"
        item = {"type": self._type(block), "id": self._item_id(block), "status": status}
        if block.kind != "call":
            own: Payload = {"role": "assistant"} if block.kind == "text" else {"summary": []}
            return item | own | {"content": [_part(block)] if is_done else []}
        namespace, tool = self._tools[block.name]
        item |= {"call_id": block.call_id, "name": tool.name} | (
            {"namespace": namespace} if namespace else {}
        )
        if tool.type == "function":
            return item | {"arguments": block.text}
        return item | {"input": json.loads(block.text)[CUSTOM_PARAMETER] if status == "completed" else ""}

    def _within(self, block: Block, event: str, /, **fields: Any) -> Payload:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if event.startswith("output_text") else {}
        return _event(event, item_id=self._item_id(block), output_index=block.index, **fields)


def _event(event: str, /, **fields: Any) -> Payload:
    return {"type": f"response.{event}", **fields}


def _part(block: Block) -> Payload:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(usage: Usage) -> Payload:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.thinking_tokens or 0},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        **usage.extensions,
    }


def _settings(body: ResponseBody, request: Request) -> Payload:
    """A response repeats its request, and strict clients want every key."""
    sent = (
        "instructions",
        "max_output_tokens",
        "tool_choice",
        "parallel_tool_calls",
        "reasoning",
        "metadata",
        "truncation",
        "prompt_cache_key",
    )
    form = body.text.format
    return body.model_dump(include=set(sent)) | {
        "tools": [
            tool.model_dump(exclude={"format"} if tool.type == "function" else {"parameters", "strict"})
            for tool in body.tools
        ],
        "text": {
            "format": form.model_dump(by_alias=True) if form.type == "json_schema" else {"type": form.type}
        },
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
        "presence_penalty": request.penalties.presence,
        "frequency_penalty": request.penalties.frequency,
        "service_tier": "flex" if body.service_tier == "flex" else "default",
        "top_logprobs": 0,
        **dict.fromkeys(("store", "background"), False),
        **dict.fromkeys(("previous_response_id", "max_tool_calls", "safety_identifier")),
    }
