"""The bodies of completions and chats."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gemma_engine.types import MAX_INTERVENTIONS
from serve_app.api.core.lens_fields import Intervention, Lens
from serve_app.api.core.schema import MAX_LOGPROBS, JsonSchema, ModelBody, Schema

MAX_PROMPTS = 2048  # times n
MAX_N = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BIASES = 1024
MAX_MESSAGES = 16384
MAX_TOOLS = 128
MAX_CHOICES = 4096
MAX_TEMPLATE_VARIABLES = 64


def _as_prompts(prompt: Any) -> Any:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) == {int})

    if is_prompt(prompt):
        return [prompt]
    if isinstance(prompt, list) and prompt and all(map(is_prompt, prompt)):
        return prompt
    raise ValueError("must be a string, a list of one or more token ids, or a list of either")


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise ValueError('only parts of type "text" are supported, not images, audio or files')
    if not all(isinstance(part.get("text"), str) for part in content):
        raise ValueError('each part needs a string in "text"')
    return "\n".join(part["text"] for part in content)


class TextPart(Schema):
    type: Literal["text"]
    text: str


Prompts = Annotated[
    list[str | list[int]],
    Field(max_length=MAX_PROMPTS),
    BeforeValidator(_as_prompts, str | list[int] | list[str] | list[list[int]]),
]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, str | list[str]),
]
Content = Annotated[str, BeforeValidator(_as_text, str | list[TextPart])]
TokenId = Annotated[str, Field(pattern=r"^-?[0-9]{1,12}$")]


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Schema):
    description: str = ""
    definition: JsonSchema = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Schema):
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, max_length=MAX_CHOICES, fail_fast=True)

    unsupported: ClassVar = dict.fromkeys(("json", "json_object", "grammar", "structural_tag"), ())


class GenerationBody(ModelBody):
    """What completions and chats have in common."""

    n: int = Field(1, ge=1, le=MAX_N)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # vLLM's clients switch it off with -1
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_BIASES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = Field([])
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guidance_scale: float = Field(1, ge=-100, le=100)
    lens: Lens | None = None
    interventions: list[Intervention] = Field([], max_length=MAX_INTERVENTIONS, fail_fast=True)
    cache_salt: str = Field("", max_length=1024)
    service_tier: str = "auto"  # "flex" yields to other work; the rest are all alike
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    unsupported: ClassVar = {"best_of": (1,), "stop_token_ids": ([],)} | dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "grammar"), ()
    )


class CompletionBody(GenerationBody):
    prompt: Prompts
    negative_prompt: str | list[int] = ""
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True

    unsupported: ClassVar = GenerationBody.unsupported | {"suffix": ("",)}


class FunctionName(Schema):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")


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


class CalledFunction(FunctionName):
    arguments: str = "{}"


class ToolCall(Schema):
    id: str = ""
    function: CalledFunction


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's and OpenRouter's name for the same

    unsupported: ClassVar = {"function_call": ()}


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
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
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
