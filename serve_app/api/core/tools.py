"""The tools that a reply may call, and our format for models that have none. docs/api.md shows it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gemma_engine.errors import RequestError
from gemma_engine.text.markup import CallSyntax
from serve_app.api.core.schema import JsonSchema

# Its markers are plain text.
OUR_CALLS = CallSyntax("<tool_call>", '{"name": "', '", "arguments": ', "}", "</tool_call>", separator="\n")

_TAG = re.compile(r"<(?=/?tool_(?:call|response)>)")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: JsonSchema
    strict: bool
    declaration: Mapping[str, Any]  # for a chat template, which may show any field, in the order given

    @classmethod
    def of(cls, name: str, description: str, parameters: JsonSchema, strict: bool) -> "Tool":
        """Declared as chat completions would, which is the form that templates know."""
        function = {"name": name, "description": description, "parameters": parameters}
        return cls(name, description, parameters, strict, {"type": "function", "function": function})


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON
    id: str = ""


@dataclass(frozen=True)
class Toolset:
    """The tools that one reply may call."""

    tools: Sequence[Tool]
    required: bool = False  # whether it must
    parallel: bool = True  # whether it may make several calls
    only: str | None = None

    @property
    def callable(self) -> list[Tool]:
        return [tool for tool in self.tools if self.only in (None, tool.name)]


def offer(
    tools: Sequence[Tool], choice: Literal["auto", "none", "required"], only: str | None, parallel: bool
) -> Toolset | None:
    """With `only`, the reply may make one call, to the tool of that name."""
    if len({tool.name for tool in tools}) < len(tools):
        raise RequestError("two tools have the same name", "tools")
    toolset = Toolset(tools, choice == "required", parallel and not only, only)
    if not toolset.callable and choice == "required":
        raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
    return toolset if tools and choice != "none" else None


def instructions(toolset: Toolset) -> str:
    """With no word of <tool_response>: a small model that has heard of it writes one in place of a call."""
    fields = (
        {"name": t.name, "description": t.description, "parameters": t.parameters} for t in toolset.callable
    )
    described = (_as_text(json.dumps(each, ensure_ascii=False)) for each in fields)
    example = write_call(ToolCall("tool_name", "{...}"))
    return "\n".join(["You can call these tools:", *described, "", "To call one, write:", example])


def write_call(call: ToolCall) -> str:
    return OUR_CALLS.write(call.name, _as_text(call.arguments))


def write_result(content: str) -> str:
    return f"<tool_response>\n{_as_text(content)}\n</tool_response>"


def _as_text(text: str) -> str:
    """A description or a result cannot forge the format's own tags."""
    return _TAG.sub("&lt;", text)
