"""The body of a request for a response."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from gemma_engine.errors import RequestError
from serve_app.api.core.conversation.content import Content, MessageContent, ResultContent, TextContent
from serve_app.api.core.schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    CalledName,
    JsonSchema,
    SamplingBody,
    Schema,
    ToolName,
    Truncation,
)
from serve_app.api.openai.responses.history import plain_items, with_updates

_STORED = ("previous_response_id", "conversation", "prompt")


def _as_items(given: Any) -> Any:
    if isinstance(given, str):
        return [{"type": "message", "role": "user", "content": given}]
    return plain_items(given) if isinstance(given, list) and len(given) <= MAX_MESSAGES else given


def _only_of(*types: str | None) -> BeforeValidator:
    """Skips tools of other types. Clients offer a web search and the like by default, and work without."""

    def keep(tools: Any) -> Any:
        if not isinstance(tools, list):
            return tools
        return [each for each in tools if not isinstance(each, dict) or each.get("type") in types]

    return BeforeValidator(keep)


class MessageItem(Schema):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: MessageContent = Field(default_factory=Content)


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    content: TextContent = ""
    summary: TextContent = ""


class CallItem(Schema):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: CalledName
    namespace: CalledName | None = None
    arguments: str = "{}"
    input: str = ""


class OutputItem(Schema):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: ResultContent = Field(default_factory=Content)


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


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenTool], Field(fail_fast=True), _only_of("function", "custom")]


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
        _only_of("function", "custom", "namespace", None),
    ] = Field([])
    tool_choice: Literal["auto", "none", "required"] | ChosenTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    truncation: Truncation = "disabled"
    metadata: dict[str, Any] = Field({})  # these two are only sent back
    prompt_cache_key: str | None = None

    unsupported: ClassVar = {"background": (False,), "top_logprobs": (0,)}

    @model_validator(mode="before")
    @classmethod
    def _read_state(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in filter(data.get, _STORED):
            message = (
                f"{name} needs stored state, and this server keeps none: send the whole history as input"
            )
            raise RequestError(message, name, "unsupported_parameter")
        return with_updates(data)

    @cached_property
    def flat_tools(self) -> dict[str, tuple[str | None, ResponseTool]]:
        """Each with its namespace, by the name that the model knows."""
        found = [
            (each.name, tool) if isinstance(each, Namespace) else (None, tool)
            for each in self.tools
            for tool in (each.tools if isinstance(each, Namespace) else [each])
        ]
        flat = {flat_name(namespace, tool.name): (namespace, tool) for namespace, tool in found}
        if len(flat) < len(found):
            raise RequestError("two tools have the same name", "tools")
        return flat


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
