"""Text in, text out, for Python callers."""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from gemma_engine.errors import RequestError
from gemma_engine.spec import FinishReason, Request, TokenEvent
from gemma_engine.text import Message, TextStream

if TYPE_CHECKING:
    from gemma_engine.engine import Engine


@dataclass
class Generation:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None  # set when `finish_reason` is "error"
    time_to_first_token: float = 0.0  # seconds from the call
    tokens_per_second: float = 0.0  # after the first token


def generate(
    engine: Engine,
    prompts: list[str],
    *,
    chat: bool = False,
    max_tokens: int = 128,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> list[Generation]:
    """With `chat`, each prompt is a user's message. Sampling that is left out is the model's own."""
    if engine.busy:
        raise RequestError("generate needs an idle engine: it would swallow the events of other requests")
    tokenizer = engine.card.tokenizer
    given: dict = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    sampling = replace(engine.card.sampling, **{k: v for k, v in given.items() if v is not None})
    stops = [stop] if isinstance(stop, str) else stop
    writers = {str(index): _Writer(TextStream(tokenizer, stops)) for index in range(len(prompts))}
    try:
        for id, text in zip(writers, prompts, strict=True):
            prompt = (
                tokenizer.encode_chat([Message("user", text)])
                if chat
                else tokenizer.encode_prompt(text).tokens
            )
            engine.add(
                Request(id, prompt, max_tokens, sampling, secrets.randbits(63) if seed is None else seed)
            )
        while engine.busy:
            for event in engine.step():
                if writers[event.request_id].write(event).finish_reason:
                    engine.abort(event.request_id)
    finally:
        for id in writers:
            engine.abort(id)
    return [writer.generation for writer in writers.values()]


class _Writer:
    def __init__(self, stream: TextStream) -> None:
        self.generation = Generation()
        self._stream = stream
        self._start = time.perf_counter()

    def write(self, event: TokenEvent) -> Generation:
        result, elapsed = self.generation, time.perf_counter() - self._start
        is_first = not result.tokens
        result.finish_reason, result.error = event.finish_reason, event.error
        for count, token in enumerate(event.tokens, 1):
            result.tokens.append(token)
            if not (event.finish_reason == "stop" and count == len(event.tokens)):
                result.text += self._stream.push(token)
            if self._stream.stopped:
                result.finish_reason = "stop"
                break
        if result.finish_reason:
            result.text += self._stream.flush()
        if is_first:
            result.time_to_first_token = elapsed
        else:
            result.tokens_per_second = (len(result.tokens) - 1) / (elapsed - result.time_to_first_token)
        return result
