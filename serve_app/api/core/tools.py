"""The tool format, which is ours because Gemma 3's template has none. docs/api.md shows it.

Every model gets the same one: how tools are described, and the grammar of a call.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gemma_engine.errors import RequestError
from serve_app.api.core.output_format import OutputFormat, compiled, json_rule, lark, literal
from serve_app.api.core.schema import JsonSchema

MAX_CALLS = 16  # in one reply; a small model may otherwise repeat itself to the end of the context
OPEN, CLOSE = "<tool_call>", "</tool_call>"

_TAG = re.compile(r"<(?=/?tool_(?:call|response)>)")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: JsonSchema
    strict: bool = False


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Toolset:
    """The tools that one reply may call."""

    tools: Sequence[Tool]
    required: bool = False  # whether it must
    parallel: bool = True  # whether it may make several calls


def offer(
    tools: Sequence[Tool], choice: Literal["auto", "none", "required"], only: str | None, parallel: bool
) -> Toolset | None:
    """With `only`, the reply may make one call, to the tool of that name."""
    if len({tool.name for tool in tools}) < len(tools):
        raise RequestError("two tools have the same name", "tools")
    tools = [tool for tool in tools if only in (None, tool.name)]
    if not tools and choice == "required":
        raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
    return Toolset(tools, choice == "required", parallel and not only) if tools and choice != "none" else None


def instructions(toolset: Toolset) -> str:
    """With no word of <tool_response>: a small model that has heard of it writes one in place of a call."""
    fields = (
        {"name": t.name, "description": t.description, "parameters": t.parameters} for t in toolset.tools
    )
    described = (_as_text(json.dumps(each, ensure_ascii=False)) for each in fields)
    example = write_call(ToolCall("tool_name", "{...}"))
    return "\n".join(["You can call these tools:", *described, "", "To call one, write:", example])


def write_call(call: ToolCall) -> str:
    return f"{_header(call.name)}{_as_text(call.arguments)}}}{CLOSE}"


def write_result(content: str) -> str:
    return f"<tool_response>\n{_as_text(content)}\n</tool_response>"


def call_grammar(toolset: Toolset, answer: OutputFormat | None) -> str:
    """`answer` is the form of a reply that calls nothing."""
    calls = []
    for tool in toolset.tools:
        param = f"tools.{tool.name}.parameters"
        arguments = json_rule({"properties": {}} | tool.parameters | {"type": "object"}, tool.strict, param)
        calls.append(f"{literal(_header(tool.name).removeprefix(OPEN))} {arguments} {literal('}' + CLOSE)}")
    more = f" ({literal(chr(10) + OPEN)} call){{0,{MAX_CALLS - 1}}}" if toolset.parallel else ""
    rules = {"call": " | ".join(calls), "calls": f"call{more}"}

    answer_rule = answer and answer.rule()
    if toolset.required:
        start = f"{literal(OPEN)} calls"
    elif answer_rule:
        start = f"{literal(OPEN)} calls | {answer_rule}"
    else:  # free text, until the model opens a call
        start = "TEXT | opening calls"
        rules |= {"TEXT": r"/(.|\n)*/", "opening[lazy]": f"TEXT {literal(OPEN)}"}
    return lark(compiled(start, "tools", rules=rules), rules)


def _header(name: str) -> str:
    return f'{OPEN}{{"name": "{name}", "arguments": '


def _as_text(text: str) -> str:
    """A description or a result cannot forge the format's own tags."""
    return _TAG.sub("&lt;", text)
