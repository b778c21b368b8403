"""A reply as it arrives, in no protocol's words. Each choice has its own events, and `End` is the last."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from gemma_engine.types import Column, Logprob


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Thinking:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    number: int  # among the choice's tool calls
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    number: int
    text: str  # the next piece of their JSON


@dataclass(frozen=True, slots=True)
class ScoredPrompt:
    """First of all, if prompt logprobs were asked for."""

    tokens: Sequence[int]
    logprobs: Sequence[Logprob]  # of all but the first


@dataclass(frozen=True, slots=True)
class ScoredToken:
    """One for each new token, if logprobs were asked for. It may come before its text."""

    token: int
    logprob: Logprob
    is_stop: bool  # a stop token, which has no text


@dataclass(frozen=True, slots=True)
class LensColumn:
    column: Column
    layers: Sequence[int]  # of its cells
    pinned: Sequence[str]  # the words of each cell's ranks


@dataclass(frozen=True, slots=True)
class End:
    reason: Literal["stop", "length", "tool_calls"]
    cut_call: int | None = None  # the number of a call whose arguments were not finished
    stop_string: str | None = None
    is_loop: bool = False  # which is why its reason is "length"

    @property
    def extensions(self) -> dict[str, str]:
        """Our own fields, which are alike in every protocol."""
        return {"ended_by": "loop"} if self.is_loop else {}


Event = Text | Thinking | CallStart | CallArguments | ScoredPrompt | ScoredToken | LensColumn | End


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int  # a prompt counts once, however many choices it has
    cached_tokens: int  # among those
    completion_tokens: int
    thinking_tokens: int | None  # among those; None for a model that cannot think
    dropped_turns: int = 0  # to make the prompt fit

    @property
    def extensions(self) -> dict[str, int]:
        return {"dropped_turns": self.dropped_turns} if self.dropped_turns else {}


@dataclass(frozen=True, slots=True)
class Progress:
    """What has happened since the last one."""

    events: Mapping[int, Sequence[Event]]  # by the index of their choice
    usage: Usage  # so far
    fingerprint: str | None
    is_last: bool
