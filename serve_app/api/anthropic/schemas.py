"""The bodies of requests for a message, and for the count of its tokens."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from gemma_engine.images import Picture
from serve_app.api.core.content import Content, MixedContent, TextContent, read_source
from serve_app.api.core.schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    JsonSchema,
    SamplingBody,
    Schema,
    Stops,
    ToolName,
)

_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset")


def _as_blocks(content: Any) -> Any:
    if isinstance(content, list) and any(
        isinstance(each, dict) and each.get("type") == "document" for each in content
    ):
        raise ValueError("only text and images are supported, not documents")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _without_hosted(tools: Any) -> Any:
    """Clients offer a web search and the like by default, and work without."""
    if not isinstance(tools, list):
        return tools
    return [
        each for each in tools if not (isinstance(each, dict) and str(each.get("type")).startswith(_HOSTED))
    ]


class TextBlock(Schema):
    type: Literal["text"]
    text: str


class ImageBlock(Schema):
    type: Literal["image"]
    source: Annotated[Picture, PlainValidator(read_source, dict[str, str])]


class ThinkingBlock(Schema):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Schema):
    type: Literal["tool_use"]
    id: str
    name: ToolName
    input: dict[str, Any] = Field({})


class ToolResultBlock(Schema):
    type: Literal["tool_result"]
    tool_use_id: str
    content: MixedContent = Field(default_factory=Content)
    is_error: bool = False


InputBlock = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class InputMessage(Schema):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[InputBlock], Field(fail_fast=True), BeforeValidator(_as_blocks, str | list[InputBlock])
    ]


class MessagesTool(Schema):
    name: ToolName
    description: str = ""
    input_schema: JsonSchema
    strict: bool = False


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class ThinkingSwitch(Schema):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"


class SchemaFormat(Schema):
    type: Literal["json_schema"]
    definition: JsonSchema = Field(alias="schema")


class OutputConfig(Schema):
    format: SchemaFormat | None = None


class CountBody(SamplingBody):
    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: TextContent = ""
    tools: Annotated[
        list[MessagesTool], Field(max_length=MAX_TOOLS, fail_fast=True), BeforeValidator(_without_hosted)
    ] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingSwitch = ThinkingSwitch()
    output_config: OutputConfig = OutputConfig()
    output_format: SchemaFormat | None = None  # the older place of `output_config.format`

    unsupported: ClassVar = {"container": (), "mcp_servers": ([],)}


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=0)
    stop_sequences: Stops = Field([])
