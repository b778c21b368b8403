"""The bodies of completions and chats."""

import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from gemma_engine.errors import RequestError
from gemma_engine.types import MAX_INTERVENTIONS
from serve_app.api.core.conversation.content import Content, MessageContent
from serve_app.api.core.lens_fields import Intervention, Lens, WorkspaceLevel
from serve_app.api.core.schema import (
    MAX_LOGPROBS,
    MAX_MESSAGES,
    MAX_PROMPTS,
    MAX_TOOLS,
    CalledName,
    JsonSchema,
    SamplingBody,
    Schema,
    Stops,
    ToolName,
    Truncation,
)

CUSTOM_PARAMETER = "input"  # the models know only functions, so a custom tool is one with a string
MAX_N = 128
MAX_BIASES = 1024
MAX_CHOICES = 4096
MAX_TEMPLATE_VARIABLES = 64
ONE_FORMAT = "send only one of response_format, a schema, a regex, a choice and a grammar"

# vLLM's and llama-server's, for the keys of `structured_outputs`.
_OLDER_NAMES = {f"guided_{key}": key for key in ("json", "regex", "choice", "grammar")} | {
    "grammar": "grammar"
}


def _parsed(schema: Any) -> Any:
    return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema


def _as_prompts(prompt: Any) -> Any:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) == {int})

    if is_prompt(prompt):
        return [prompt]
    if isinstance(prompt, list) and prompt and all(map(is_prompt, prompt)):
        return prompt
    raise ValueError("must be a string, a list of one or more token ids, or a list of either")


Prompts = Annotated[
    list[str | list[int]],
    Field(max_length=MAX_PROMPTS),
    BeforeValidator(_as_prompts, str | list[int] | list[str] | list[list[int]]),
]
TokenId = Annotated[str, Field(pattern=r"^-?[0-9]{1,12}$")]


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Schema):
    description: str = ""
    definition: JsonSchema = Field({"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Schema):
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, max_length=MAX_CHOICES, fail_fast=True)
    definition: Annotated[JsonSchema, BeforeValidator(_parsed)] | None = Field(default=None, alias="json")
    json_object: bool = False
    grammar: str | None = None

    unsupported: ClassVar = {"structural_tag": ()}


class GenerationBody(SamplingBody):
    """What completions and chats have in common."""

    n: int = Field(1, ge=1, le=MAX_N)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_BIASES)
    stop: Stops = Field([])
    stop_token_ids: list[int] = Field([], max_length=MAX_BIASES, fail_fast=True)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guidance_scale: float = Field(1, ge=-100, le=100)
    lens: Lens | None = None
    interventions: list[Intervention] = Field([], max_length=MAX_INTERVENTIONS, fail_fast=True)
    workspace_off: WorkspaceLevel | None = None
    stream_options: StreamOptions = StreamOptions()

    unsupported: ClassVar = {"best_of": (1,)}

    @model_validator(mode="before")
    @classmethod
    def _read_older_names(cls, data: Any) -> Any:
        given = (
            [name for name in _OLDER_NAMES if data.get(name) is not None] if isinstance(data, dict) else []
        )
        if given and (given[1:] or data.get("structured_outputs")):
            raise RequestError(ONE_FORMAT, given[0])
        return data | {"structured_outputs": {_OLDER_NAMES[given[0]]: data[given[0]]}} if given else data


class CompletionBody(GenerationBody):
    prompt: Prompts
    negative_prompt: str | list[int] = ""
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True

    unsupported: ClassVar = GenerationBody.unsupported | {"suffix": ("",)}


class FunctionName(Schema):
    name: ToolName


class Function(FunctionName):
    description: str = ""
    parameters: JsonSchema = Field({})
    strict: bool = False


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function
    _as_sent: dict[str, Any]

    @model_validator(mode="wrap")
    @classmethod
    def _keep(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        tool = validate(data)
        function = {key: value for key, value in data["function"].items() if value is not None}
        tool._as_sent = data | {"function": function}
        return tool

    @property
    def as_sent(self) -> dict[str, Any]:
        return self._as_sent


class NamedTool(Schema):
    function: FunctionName


class Allowed(Schema):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedTools(Schema):
    allowed_tools: Allowed


def _as_text(arguments: Any) -> Any:
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


class CalledFunction(Schema):
    name: CalledName
    arguments: Annotated[str, BeforeValidator(_as_text)] = "{}"


class ToolCall(Schema):
    id: str = ""
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _read_custom(cls, data: Any) -> Any:
        match data:
            case {"custom": {"name": name, "input": text}}:
                return data | {"function": {"name": name, "arguments": {CUSTOM_PARAMETER: text}}}
        return data


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: MessageContent = Field(default_factory=Content)
    refusal: str = ""
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    function_call: CalledFunction | None = None  # the older form of a call, whose result is a "function"'s
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's and OpenRouter's name for the same


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    negative_messages: list[ChatMessage] | None = Field(
        None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True
    )
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    truncation: Truncation = "disabled"
    show_schema: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=MAX_TEMPLATE_VARIABLES)

    unsupported: ClassVar = GenerationBody.unsupported | {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "chat_template": (),
    }
