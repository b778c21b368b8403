"""The tool format, which is ours because Gemma 3's template has none. docs/api.md shows it.

Every model gets the same one: how tools are described, the grammar of a call, and how a call is read back.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from gemma_engine.errors import RequestError
from serve_app.api.grammars import compiled, json_rule, lark, literal, reply_rule
from serve_app.api.schemas import CalledFunction, ChatBody, Function, NamedTool

MAX_CALLS = 16  # in one reply; a small model may otherwise repeat itself to the end of the context
OPEN, CLOSE = "<tool_call>", "</tool_call>"

_HEADER = re.compile(OPEN + r'\{"name": "([^"]+)", "arguments": ')
_TAG = re.compile(r"<(?=/?tool_(?:call|response)>)")


def offered(body: ChatBody) -> list[Function]:
    """The functions that this reply may call."""
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise RequestError("two tools have the same name", "tools")
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("auto", "none"):
        raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
    return [] if choice == "none" else functions


def instructions(functions: list[Function]) -> str:
    """With no word of <tool_response>: a small model that has heard of it writes one in place of a call."""
    described = (json.dumps(f.model_dump(exclude={"strict"}), ensure_ascii=False) for f in functions)
    example = write_call(CalledFunction(name="tool_name", arguments="{...}"))
    return "\n".join(
        ["You can call these tools:", *map(_as_text, described), "", "To call one, write:", example]
    )


def write_call(function: CalledFunction) -> str:
    return f"{_header(function.name)}{_as_text(function.arguments)}}}{CLOSE}"


def write_result(content: str) -> str:
    return f"<tool_response>\n{_as_text(content)}\n</tool_response>"


def call_grammar(body: ChatBody, functions: list[Function]) -> str:
    calls = []
    for function in functions:
        param = f"tools.{function.name}.parameters"
        arguments = json_rule(
            {"properties": {}} | function.parameters | {"type": "object"}, function.strict, param
        )
        calls.append(
            f"{literal(_header(function.name).removeprefix(OPEN))} {arguments} {literal('}' + CLOSE)}"
        )
    several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedTool)
    more = f" ({literal(chr(10) + OPEN)} call){{0,{MAX_CALLS - 1}}}" if several else ""
    rules = {"call": " | ".join(calls), "calls": f"call{more}"}

    answer = reply_rule(body)
    if body.tool_choice != "auto":
        start = f"{literal(OPEN)} calls"
    elif answer:
        start = f"{literal(OPEN)} calls | {answer}"
    else:  # free text, until the model opens a call
        start = "TEXT | opening calls"
        rules |= {"TEXT": r"/(.|\n)*/", "opening[lazy]": f"TEXT {literal(OPEN)}"}
    return lark(compiled(start, "tools", rules=rules), rules)


class Piece(NamedTuple):
    """Part of a reply: plain text if `name` is None, else the start of a call (a name) or more of it ("")."""

    name: str | None
    text: str


class CallReader:
    """Splits a reply that follows `call_grammar`, as it arrives, into text and calls."""

    def __init__(self, calls_only_at_start: bool) -> None:
        self.calls = 0
        self._calls_only_at_start = calls_only_at_start  # a structured answer may itself spell the tag
        self._is_answer = False
        self._held = ""
        self._depth: int | None = None  # of braces in the arguments; None outside them
        self._in_string = self._escaped = False

    @property
    def is_inside_call(self) -> bool:
        return self._depth is not None or self._held.lstrip().startswith(OPEN)

    def read(self, text: str, is_last: bool) -> Iterator[Piece]:
        self._held += text
        while self._held:
            if self._depth is not None:
                yield Piece("", self._take(self._arguments_length()))
            elif not self.calls and (length := self._text_length(is_last)):
                yield Piece(None, self._take(length))
            elif header := _HEADER.search(self._held):
                self._take(header.end())
                self.calls, self._depth = self.calls + 1, 0
                yield Piece(header[1], "")
            else:
                return

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _text_length(self, is_last: bool) -> int:
        """How much of what is held cannot belong to a call."""
        held = self._held
        self._is_answer |= self._calls_only_at_start and not OPEN.startswith(held[: len(OPEN)])
        if OPEN in held and not self._is_answer:
            return held.index(OPEN)
        tail = held.rfind("<")
        could_open = tail >= 0 and OPEN.startswith(held[tail:]) and not (is_last or self._is_answer)
        return tail if could_open else len(held)

    def _arguments_length(self) -> int:
        assert self._depth is not None
        for length, character in enumerate(self._held, 1):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if self._depth == 0:
                    self._depth = None
                    return length
        return len(self._held)


def _header(name: str) -> str:
    return f'{OPEN}{{"name": "{name}", "arguments": '


def _as_text(text: str) -> str:
    """A description or a result cannot forge the format's own tags."""
    return _TAG.sub("&lt;", text)
