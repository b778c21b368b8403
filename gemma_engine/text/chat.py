"""A conversation, and the format that makes it one text which ends where the assistant starts to speak."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import groupby
from typing import Any, Literal, Protocol

THINKING_SWITCH = "enable_thinking"  # the variable by which templates know it
FIXED_DATE = date(2024, 7, 26)  # for what must not change from day to day, such as a text's embedding
# Lone surrogates, which no accepted text contains.
IMAGE = "\ud801"  # an image's place in a message
SOFT_TOKENS = "\ud802"  # the place of one span's soft tokens in a prompt
AUDIO = "\ud803"  # a recording's place in a message
MARKS = re.compile(f"([{IMAGE}{AUDIO}])")

Role = Literal["system", "user", "assistant", "tool", "query", "document"]  # the last two are a reranker's


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Message:
    role: Role
    content: str
    thinking: str = ""  # this and the calls are the assistant's
    calls: Sequence[Call] = ()
    answers: int = 0  # a tool's message is the result of that one among the last calls


@dataclass(frozen=True)
class ChatOptions:
    tools: Sequence[Mapping[str, Any]] = ()  # as OpenAI's API declares them, which is how templates read them
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    today: date | None = None  # None reads the clock

    @property
    def thinking(self) -> bool | None:
        """None leaves it to the template."""
        return self.variables.get(THINKING_SWITCH)


def without_thinking(today: date) -> ChatOptions:
    return ChatOptions(variables={THINKING_SWITCH: False}, today=today)


@dataclass(frozen=True)
class Preamble:
    """What a model's maker starts every conversation with."""

    system: str = ""  # unless the conversation has a system message of its own
    examples: tuple[Message, ...] = ()

    def before(self, messages: Sequence[Message]) -> list[Message]:
        if messages[0].role == "system":
            return [messages[0], *self.examples, *messages[1:]]
        system = [Message("system", self.system)] if self.system else []
        return [*system, *self.examples, *messages]


class ChatFormat(Protocol):
    """Its `repr` must tell it from any other, because that enters the tokenizer's digest."""

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str: ...


def trimmed(content: str) -> str:
    """Each of its texts, as Gemma's templates have it."""
    return "".join(part.strip() for part in MARKS.split(content))


def take_turns(messages: Sequence[Message]) -> list[Message]:
    """Make system messages the user's, and join neighbours of one role. Trims as most templates do."""
    return [
        Message(
            "assistant" if is_assistant else "user",
            "\n\n".join(each.content if each.role == "system" else trimmed(each.content) for each in run),
        )
        for is_assistant, run in groupby(messages, lambda message: message.role == "assistant")
    ]
