"""A conversation in no protocol's words, and how the results of tools are joined to their calls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any, Literal

from gemma_engine.images import Picture
from gemma_engine.text.chat import MARKS
from serve_app.api.core.conversation.attachments import Attachment
from serve_app.api.core.conversation.content import Content, Part
from serve_app.api.core.tools.toolset import ToolCall, Toolset

NO_RESULT = "(no result)"
STRAY_RESULT = "The result of an earlier call to a tool:\n"

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Turn:
    role: Role  # a tool's turn is the result of a call
    text: str
    calls: Sequence[ToolCall] = ()  # this and the thinking are the assistant's alone
    thinking: str = ""
    call_id: str = ""  # of the call that a result answers
    attachments: Sequence[Attachment] = ()  # one for each mark in the text

    @property
    def pictures(self) -> list[Picture]:
        return [each for each in self.attachments if isinstance(each, Picture)]

    def with_parts(self, parts: Mapping[int, Sequence[Part]]) -> "Turn":
        """They take the places of the attachments that have those identities."""
        if not any(id(each) in parts for each in self.attachments):
            return self
        first, *texts = MARKS.split(self.text)[::2]
        mended: list[Part] = [first]
        for attachment, text in zip(self.attachments, texts, strict=True):
            mended += *parts.get(id(attachment), [attachment]), text
        content = Content.of(filter(None, mended))
        return replace(self, text=content.text, attachments=content.attachments)


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[Turn]
    toolset: Toolset | None = None
    continues: bool = False  # the reply goes on from the last turn, which is the assistant's
    negative_turns: Sequence[Turn] | None = None  # for guidance; by default, all but the system's
    thinking: bool | None = None  # whether the reply should start with it
    variables: Mapping[str, Any] = field(default_factory=dict)  # others for the chat template
    param: str = "messages"  # what the protocol calls the turns
    today: date | None = None  # for the chat template; None reads the clock
    truncates: bool = False  # its oldest turns are dropped if it does not fit

    @property
    def all_turns(self) -> list[Turn]:
        return [*self.turns, *(self.negative_turns or ())]

    def may_lose_attachments(self, turn: Turn) -> bool:
        """Whether they may go, to keep within the limits on their number."""
        if turn.role == "user":
            return self.truncates and turn is not self._last_of_user
        return turn.role != "system"

    @cached_property
    def _last_of_user(self) -> Turn | None:
        return next((turn for turn in reversed(self.turns) if turn.role == "user"), None)

    def with_parts(self, parts: Mapping[int, Sequence[Part]]) -> "Conversation":
        negative = self.negative_turns and [turn.with_parts(parts) for turn in self.negative_turns]
        return replace(self, turns=[turn.with_parts(parts) for turn in self.turns], negative_turns=negative)


class _Exchange:
    """A turn, and the results of its calls."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self._results: dict[int, list[Turn]] = {}  # by the number of their call
        numbers: dict[str | None, list[int]] = {None: list(range(len(turn.calls)))}
        for number, call in enumerate(turn.calls):
            numbers.setdefault(call.id, []).append(number)
        self._numbers = numbers
        self._unseen: dict[str | None, Iterator[int]] = {id: iter(each) for id, each in numbers.items()}

    def answer(self, call_id: str | None, result: Turn) -> None:
        """The first call with that id, or with any, that has no result yet. If all have one, the last."""
        unanswered = (number for number in self._unseen[call_id] if number not in self._results)
        number = next(unanswered, self._numbers[call_id][-1])
        self._results.setdefault(number, []).append(result)

    @property
    def results(self) -> list[Turn]:
        """One for each call. Without it, a template would end the prompt where the tool should speak."""
        missing = [Turn("tool", NO_RESULT)]
        calls = enumerate(self.turn.calls)
        return [_joined(self._results.get(number, missing), call.id) for number, call in calls]


def with_results(turns: Sequence[Turn]) -> list[tuple[Turn, list[Turn]]]:
    """The other turns, each with the results of its calls in their order, by which a model pairs them."""
    exchanges = []
    by_call_id: dict[str, _Exchange] = {}
    latest: _Exchange | None = None  # that has calls
    for turn in turns:
        if turn.role != "tool":
            exchange = _Exchange(turn)
            exchanges.append(exchange)
            by_call_id |= {call.id: exchange for call in turn.calls}
            latest = exchange if turn.calls else latest
        elif turn.call_id and turn.call_id in by_call_id:
            by_call_id[turn.call_id].answer(turn.call_id, turn)
        elif latest and not (turn.call_id and latest.turn.calls[-1].id):  # a client that keeps no ids
            latest.answer(None, turn)
        else:  # its client has cut the call from the history
            exchanges.append(_Exchange(replace(turn, role="user", text=STRAY_RESULT + turn.text)))
    return [(exchange.turn, exchange.results) for exchange in exchanges]


def _joined(results: list[Turn], call_id: str) -> Turn:
    attachments = [attachment for each in results for attachment in each.attachments]
    return Turn("tool", "\n".join(each.text for each in results), call_id=call_id, attachments=attachments)
