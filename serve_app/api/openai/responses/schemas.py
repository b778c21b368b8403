"""The body of a request for a response."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from gemma_engine.errors import RequestError
from serve_app.api.core.content import Content, MixedContent, TextContent
from serve_app.api.core.schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    JsonSchema,
    SamplingBody,
    Schema,
    ToolName,
)

_STORED = ("previous_response_id", "conversation", "prompt")


def _stateless(name: str, param: str) -> RequestError:
    message = f"{name} needs stored state, and this server keeps none: send the whole history as input"
    return RequestError(message, param, "unsupported_parameter")


def _as_items(given: Any) -> Any:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list) or len(items) > MAX_MESSAGES:
        return items
    if any(isinstance(item, dict) and item.get("type") == "item_reference" for item in items):
        raise _stateless("an item_reference", "input")
    return [
        item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items
    ]


def _without_hosted(tools: Any) -> Any:
    """Clients offer a web search and the like by default, and work without."""
    if not isinstance(tools, list):
        return tools
    return [
        each
        for each in tools
        if not isinstance(each, dict) or each.get("type") in ("function", "custom", "namespace", None)
    ]


class MessageItem(Schema):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: MixedContent = Field(default_factory=Content)


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    content: TextContent = ""
    summary: TextContent = ""


class CallItem(Schema):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: ToolName
    namespace: ToolName | None = None
    arguments: str = "{}"
    input: str = ""


class OutputItem(Schema):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: MixedContent = Field(default_factory=Content)


Item = Annotated[MessageItem | ReasoningItem | CallItem | OutputItem, Field(discriminator="type")]


class InputFormat(Schema):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class ResponseTool(Schema):
    """A custom one takes free text, in place of parameters."""

    type: Literal["function", "custom"]
    name: ToolName
    description: str = ""
    parameters: JsonSchema = Field({})
    strict: bool = False
    format: InputFormat = InputFormat()


class Namespace(Schema):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[ResponseTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ChosenTool(Schema):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    description: str = ""
    definition: JsonSchema = Field(default={"type": "object"}, alias="schema")
    strict: bool = False


class TextOptions(Schema):
    format: TextFormat = TextFormat()


class Reasoning(Schema):
    effort: str | None = None
    summary: str | None = None


class ResponseBody(SamplingBody):
    model: str  # Open Responses requires it
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, str | list[Item]),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Annotated[
        list[Annotated[ResponseTool | Namespace, Field(discriminator="type")]],
        Field(max_length=MAX_TOOLS, fail_fast=True),
        BeforeValidator(_without_hosted),
    ] = Field([])
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    metadata: dict[str, Any] = Field({})  # these two are only sent back
    prompt_cache_key: str | None = None

    unsupported: ClassVar = {"background": (False,), "top_logprobs": (0,)}

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, data: Any) -> Any:
        for name in _STORED:
            if isinstance(data, dict) and data.get(name):
                raise _stateless(name, name)
        return data

    @cached_property
    def flat_tools(self) -> dict[str, tuple[str | None, ResponseTool]]:
        """Each with its namespace, by the name that the model knows."""
        found = [
            (each.name, tool) if isinstance(each, Namespace) else (None, tool)
            for each in self.tools
            for tool in (each.tools if isinstance(each, Namespace) else [each])
        ]
        flat = {flat_name(namespace, tool.name): (namespace, tool) for namespace, tool in found}
        if len(found) > MAX_TOOLS:
            raise RequestError(f"there are more than the limit of {MAX_TOOLS} tools", "tools")
        if len(flat) < len(found):
            raise RequestError("two tools have the same name", "tools")
        return flat


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
