"""Text in, text out, for Python callers."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Protocol

from gemma_engine.core.card import ModelCard
from gemma_engine.core.checks import check_task
from gemma_engine.errors import RequestError
from gemma_engine.text import ChatOptions, Message, Transcript
from gemma_engine.text.chat import THINKING_SWITCH
from gemma_engine.types import FinishReason, Request, TokenEvent


class Stepper(Protocol):
    """As much of `Engine` as generating needs."""

    card: ModelCard

    @property
    def busy(self) -> bool: ...
    def add(self, request: Request) -> None: ...
    def abort(self, request_id: str) -> None: ...
    def step(self) -> list[TokenEvent]: ...


@dataclass
class Generation:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None  # set when `finish_reason` is "error"
    time_to_first_token: float = 0.0  # seconds from the call
    tokens_per_second: float = 0.0  # after the first token
    thinking: str = ""  # what came before the text of a chat's reply


def generate(
    engine: Stepper,
    prompts: list[str],
    *,
    chat: bool = False,
    adapter: str | None = None,
    thinking: bool | None = None,
    today: date | None = None,
    max_tokens: int = 128,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> list[Generation]:
    """With `chat`, each prompt is a user's message. Settings that are left out are the model's own."""
    if engine.busy:
        raise RequestError("generate needs an idle engine: it would swallow the events of other requests")
    card = engine.card.of(adapter)
    check_task(card, "text")
    tokenizer = card.tokenizer
    defaults = card.defaults
    given: dict = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    sampling = replace(defaults.sampling, **{k: v for k, v in given.items() if v is not None})
    stops = [*([stop] if isinstance(stop, str) else stop), *defaults.stop]
    seed = defaults.seed if seed is None else seed
    variables = {} if thinking is None else {THINKING_SWITCH: thinking}
    options = ChatOptions(variables=variables, today=today or date.today())

    def encode(text: str) -> tuple[int, ...]:
        if chat:
            return tokenizer.encode_chat([Message("user", text)], options)
        return tokenizer.encode_prompt(text).tokens

    encoded = {str(index): encode(text) for index, text in enumerate(prompts)}
    transcripts = {id: Transcript(tokenizer, stops, prompt if chat else ()) for id, prompt in encoded.items()}
    results = {id: Generation(tokens=transcript.tokens) for id, transcript in transcripts.items()}
    started = time.perf_counter()
    try:
        for id, prompt in encoded.items():
            own_seed = secrets.randbits(63) if seed is None else seed
            request = Request(id, prompt, max_tokens, sampling, own_seed, penalties=defaults.penalties)
            engine.add(replace(request, flex=True, adapter=adapter))  # as flex, because nobody is watching
        while engine.busy:
            for event in engine.step():
                result = results[event.request_id]
                _record(result, transcripts[event.request_id], event, time.perf_counter() - started)
                if result.finish_reason:
                    engine.abort(event.request_id)
    finally:
        for id in results:
            engine.abort(id)
    return list(results.values())


def _record(result: Generation, transcript: Transcript, event: TokenEvent, elapsed: float) -> None:
    is_first = not result.tokens
    result.text += transcript.read(event)
    result.thinking += transcript.thoughts.take() if transcript.thoughts else ""
    result.finish_reason = transcript.finish_reason
    result.error = event.error
    if is_first:
        result.time_to_first_token = elapsed
    else:
        result.tokens_per_second = (len(result.tokens) - 1) / (elapsed - result.time_to_first_token)
