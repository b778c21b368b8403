"""Rewrites a chat template's loops, so that it writes the same text in time that grows with the chat.

Jinja has no `break` by default, and no way to look a value up. So for each message Gemma 4's template goes
through all the later ones, and for each result through all the calls. A long history took it minutes.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.nodes import Call, Compare, Const, For, Getattr, If, Name, Not, Operand
from jinja2.runtime import Context

from gemma_engine.errors import RequestError

MOST_LOOP_STEPS = 1 << 21  # for loops that are slow in some other way
STEPS_VARIABLE = "loop_steps_left"


class Steps:
    """What is left for all the loops of one conversation."""

    def __init__(self) -> None:
        self.left = MOST_LOOP_STEPS


class Calls(list[dict[str, Any]]):
    """One message's `tool_calls`, whose ids all differ."""

    def __init__(self, calls: Iterable[dict[str, Any]]) -> None:
        super().__init__(calls)
        self.by_id = {call["id"]: [call] for call in self}


def rewrite_loops(template: nodes.Template) -> None:
    for loop in list(template.find_all(For)):
        match loop:
            case For(target=Name(name=item), body=[If() as only], else_=[], test=None, recursive=False):
                _stop_when_idle(only, item)
                if wanted := _id_searched_for(only, item):
                    loop.iter = _filtered(loop.iter, "with_id", wanted)
        loop.iter = _filtered(loop.iter, "counted")


def _stop_when_idle(only: If, item: str) -> None:
    """Once a flag makes the loop's one statement do nothing, nothing is left that could change that flag."""
    match only:
        case If(test=Not(node=Getattr(node=Name(name=flags))), elif_=[], else_=[]):
            idle_branch = only.else_
        case If(test=Getattr(node=Name(name=flags)), body=[]):
            idle_branch = only.body
        case _:
            return
    if flags not in (item, "loop"):
        idle_branch.append(nodes.Break())


def _id_searched_for(only: If, item: str) -> nodes.Expr | None:
    """Of a loop that does nothing but `if item.get('id') == other.get(KEY)`."""
    match only:
        case If(
            test=Compare(
                expr=Call(node=Getattr(node=Name(name=left), attr="get"), args=[Const(value="id")]),
                ops=[Operand(op="eq", expr=Call(node=Getattr(node=Name(name=other), attr="get")) as wanted)],
            ),
            elif_=[],
            else_=[],
        ) if left == item != other and all(isinstance(each, Const) for each in wanted.args):
            if not any(name.name == "loop" or name.ctx != "load" for name in only.find_all(Name)):
                return wanted
    return None


def _filtered(items: nodes.Node, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(items, name, list(arguments), [], None, None)


def _with_id(items: Iterable[Any], id: object) -> Iterable[Any]:
    return items.by_id.get(id, []) if isinstance(items, Calls) and isinstance(id, str) else items


@pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    steps = context[STEPS_VARIABLE]
    for item in items:
        steps.left -= 1
        if steps.left < 0:
            raise RequestError(
                "there are more messages than the model's chat template can render in time", "messages"
            )
        yield item


FILTERS = {"with_id": _with_id, "counted": _counted}
