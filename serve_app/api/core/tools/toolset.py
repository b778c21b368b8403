"""The tools that a reply may call, and our format for models that have none. docs/api.md shows it."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import from_json

from gemma_engine.errors import RequestError
from gemma_engine.text.markup import CallSyntax
from serve_app.api.core.schema import MAX_TOOLS, JsonSchema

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

    @property
    def parsed_arguments(self) -> dict[str, Any]:
        """Of a call that was cut off, as many as had been written."""
        with suppress(ValueError):
            value = from_json(self.arguments.strip() or "{}", allow_partial="trailing-strings")
            if isinstance(value, dict):
                return value
        return {"arguments": self.arguments}


@dataclass(frozen=True)
class Toolset:
    """The tools that one reply may call."""

    tools: Sequence[Tool]
    required: bool = False  # whether it must
    parallel: bool = True  # whether it may make several calls
    allowed: Collection[str] | None = None  # the names of those that it may call, if not all

    @property
    def callable(self) -> list[Tool]:
        return [tool for tool in self.tools if self.allowed is None or tool.name in self.allowed]


def offer(
    tools: Sequence[Tool],
    choice: Literal["auto", "none", "required"],
    parallel: bool = True,
    allowed: Collection[str] | None = None,
) -> Toolset | None:
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"there are more than the limit of {MAX_TOOLS} tools", "tools")
    if len({tool.name for tool in tools}) < len(tools):
        raise RequestError("two tools have the same name", "tools")
    toolset = Toolset(tools, choice == "required", parallel, allowed)
    if not toolset.callable and choice == "required":
        raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
    return toolset if toolset.callable and choice != "none" else None


def demand(tools: Sequence[Tool], name: str) -> Toolset | None:
    """One call, to the tool of that name."""
    return offer(tools, "required", parallel=False, allowed={name})


def describe_tools(toolset: Toolset) -> str:
    """With no word of <tool_response>: a small model that has heard of it writes one in place of a call."""
    fields = (
        {"name": t.name, "description": t.description, "parameters": t.parameters} for t in toolset.callable
    )
    described = (_as_text(json.dumps(each, ensure_ascii=False)) for each in fields)
    example = OUR_CALLS.write("tool_name", "{...}")
    return "\n".join(["You can call these tools:", *described, "", "To call one, write:", example])


def write_call(call: ToolCall) -> str:
    """Arguments that are whole stay as they were written, since the cache has those tokens."""
    try:
        from_json(arguments := call.arguments)
    except ValueError:
        arguments = json.dumps(call.parsed_arguments, ensure_ascii=False)
    return OUR_CALLS.write(call.name, _as_text(arguments))


def write_result(content: str) -> str:
    return f"<tool_response>\n{_as_text(content)}\n</tool_response>"


def _as_text(text: str) -> str:
    """A description or a result cannot forge the format's own tags."""
    return _TAG.sub("&lt;", text)
