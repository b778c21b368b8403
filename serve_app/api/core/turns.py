"""The turns of a conversation, and how the results of tools are joined to their calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gemma_engine.errors import RequestError
from gemma_engine.images import Picture
from serve_app.api.core.tools import ToolCall

NO_RESULT = "(no result)"


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]  # a tool's turn is the result of a call
    text: str
    calls: Sequence[ToolCall] = ()  # this and the thinking are the assistant's alone
    thinking: str = ""
    call_id: str = ""  # of the call that a result answers
    pictures: Sequence[Picture] = ()  # one for each `IMAGE` in the text


def with_results(turns: Sequence[Turn], param: str) -> list[tuple[Turn, list[Turn]]]:
    """The other turns, each with the results of its calls in their order, by which a model pairs them."""
    joined: list[tuple[Turn, dict[int, list[Turn]]]] = []
    named: dict[
        str, tuple[list[int], dict[int, list[Turn]]]
    ] = {}  # by id: its calls, and their turn's results
    latest: tuple[Sequence[ToolCall], dict[int, list[Turn]]] = (), {}
    for turn in turns:
        if turn.role != "tool":
            results: dict[int, list[Turn]] = {}
            joined.append((turn, results))
            latest = (turn.calls, results) if turn.calls else latest
            own: dict[str, list[int]] = {}
            for number, call in enumerate(turn.calls):
                named[call.id] = own.setdefault(call.id, []), results
                own[call.id].append(number)
            continue
        if turn.call_id and turn.call_id in named:
            numbers, results = named[turn.call_id]
        elif latest[0] and not (turn.call_id and latest[0][-1].id):  # a client that keeps no ids
            numbers = list(range(len(latest[0])))
            results = latest[1]
        else:
            raise RequestError(
                f"the tool result {turn.call_id[:200]!r} answers no call: send that call before it",
                param,
            )
        number = next((each for each in numbers if each not in results), numbers[-1])
        results.setdefault(number, []).append(turn)
    return [
        (
            turn,
            [
                _joined(results.get(number, [Turn("tool", NO_RESULT)]))
                for number in range(max(results, default=-1) + 1)
            ],
        )
        for turn, results in joined
    ]


def _joined(results: list[Turn]) -> Turn:
    pictures = [picture for each in results for picture in each.pictures]
    return Turn("tool", "\n".join(each.text for each in results), pictures=pictures)
