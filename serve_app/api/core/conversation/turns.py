"""A conversation in no protocol's words, and how the results of tools are joined to their calls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Literal

from gemma_engine.images import Picture
from serve_app.api.core.tools.toolset import ToolCall, Toolset

NO_RESULT = "(no result)"
STRAY_RESULT = "The result of an earlier call to a tool:\n"


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]  # a tool's turn is the result of a call
    text: str
    calls: Sequence[ToolCall] = ()  # this and the thinking are the assistant's alone
    thinking: str = ""
    call_id: str = ""  # of the call that a result answers
    pictures: Sequence[Picture] = ()  # one for each `IMAGE` in the text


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
    pictures = [picture for each in results for picture in each.pictures]
    return Turn("tool", "\n".join(each.text for each in results), call_id=call_id, pictures=pictures)
