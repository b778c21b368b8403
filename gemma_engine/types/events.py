"""What the engine says about a request."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gemma_engine.types.lens import Column

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class Decision:
    probabilities: tuple[float, ...]
    code_mass: float | None  # the share of the model's next token that is one of those codes


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability before temperature or filtering, and the likeliest tokens there."""

    value: float
    top: tuple[tuple[int, float], ...] = ()  # (token, logprob), best first


@dataclass(frozen=True)
class PromptProgress:
    """How far a step has taken a request's prompt. That of a resumed request includes its reply so far."""

    request_id: str
    total: int  # tokens
    cached: int
    processed: int  # the cached ones included
    seconds: float  # since its first step began


@dataclass
class TokenEvent:
    """What one step did for one request. A stop token is reported like any other, with `stop`."""

    request_id: str
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # one for each of `tokens`, if asked for
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # all at once, in the first event
    columns: list[Column] = field(default_factory=list)  # each comes with the token that follows it
    decision: Decision | None = None
    embedding: bytes | None = None  # little-endian float32, of unit length unless it is a score
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    finish_reason: FinishReason | None = None
    error: str | None = None  # set when `finish_reason` is "error"

    def extend(self, later: TokenEvent) -> None:
        """Make this one event out of itself and the request's next."""
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.columns += later.columns
        self.finish_reason = later.finish_reason
        self.error = later.error
