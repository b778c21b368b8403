"""The bodies of requests for a message, and for the count of its tokens."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Discriminator, Field, PlainValidator, Tag, model_validator

from serve_app.api.anthropic.tools import as_custom_tools, with_tool_changes
from serve_app.api.core.conversation.content import Content, ResultContent, TextContent, read_content
from serve_app.api.core.conversation.hosted import readable_json
from serve_app.api.core.schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    CalledName,
    JsonSchema,
    SamplingBody,
    Schema,
    Stops,
    ToolName,
    Truncation,
)

# These tell a service how to go on, and say nothing to the model.
_DIRECTIVES = ("tool_addition", "tool_removal", "mcp_tool_listing", "fallback")


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _kind_of(block: Any) -> str:
    kind = str(block.get("type")) if isinstance(block, dict) else ""
    if kind in _DIRECTIVES:
        return "directive"
    tags = ("thinking", "tool_use", "tool_result", "compaction")
    return next((tag for tag in tags if kind.endswith(tag)), "part")


class PartBlock(NamedTuple):
    """Text, an image, a document or the like."""

    type: str
    content: Content

    @classmethod
    def read(cls, block: Any) -> "PartBlock":
        return cls(str(block.get("type"))[:40] if isinstance(block, dict) else "", read_content([block]))


class ThinkingBlock(Schema):
    thinking: str = ""


class ToolUseBlock(Schema):
    id: str
    name: CalledName
    input: dict[str, Any] = Field({})


class ToolResultBlock(Schema):
    type: str
    tool_use_id: str
    content: ResultContent = Field(default_factory=Content)
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _read_hosted(cls, data: dict[str, Any]) -> dict[str, Any]:
        if data["type"] in ("tool_result", "mcp_tool_result"):
            return data
        return data | {"content": readable_json(data.get("content"))}


class CompactionBlock(Schema):
    content: str = ""  # a summary, which stands for all before it


class DirectiveBlock(Schema):
    type: str


InputBlock = Annotated[
    Annotated[PartBlock, PlainValidator(PartBlock.read, dict[str, Any]), Tag("part")]
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")]
    | Annotated[CompactionBlock, Tag("compaction")]
    | Annotated[DirectiveBlock, Tag("directive")],
    Discriminator(_kind_of),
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
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0)


class SchemaFormat(Schema):
    type: Literal["json_schema"]
    definition: JsonSchema = Field(alias="schema")


class OutputConfig(Schema):
    format: SchemaFormat | None = None


class CountBody(SamplingBody):
    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: TextContent = ""
    tools: Annotated[
        list[MessagesTool], Field(max_length=MAX_TOOLS, fail_fast=True), BeforeValidator(as_custom_tools)
    ] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingSwitch = ThinkingSwitch()
    output_config: OutputConfig = OutputConfig()
    output_format: SchemaFormat | None = None  # the older place of `output_config.format`
    truncation: Truncation = "disabled"

    unsupported: ClassVar = {"container": (), "mcp_servers": ([],)}

    @model_validator(mode="before")
    @classmethod
    def _read_tool_changes(cls, data: Any) -> Any:
        return with_tool_changes(data) if isinstance(data, dict) else data


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=0)
    stop_sequences: Stops = Field([])
