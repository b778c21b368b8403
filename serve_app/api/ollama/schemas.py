"""The bodies of Ollama's chats and generations."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, PlainValidator

from gemma_engine.images import Picture
from serve_app.api.core.conversation.attachments import Recording
from serve_app.api.core.conversation.content import Unreadable, read_picture_or_recording
from serve_app.api.core.schema import (
    MAX_LOGPROBS,
    MAX_MESSAGES,
    MAX_TOOLS,
    CalledName,
    JsonSchema,
    ReplyBody,
    Schema,
    Stops,
    ToolName,
)

# Ollama's clients send recordings there too.
Images = list[Annotated[Picture | Recording | Unreadable, PlainValidator(read_picture_or_recording, str)]]


class ModelOptions(Schema):
    """Those for loading, such as `num_ctx`, are ignored."""

    model_config = ConfigDict(strict=False)  # Go takes 40.0 for 40

    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = None
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int = Field(default=-1, ge=-(2**63), lt=2**64)  # -1 is random
    stop: Stops = Field(default=[])
    num_predict: int | None = None  # below 1, there is no limit
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repeat_penalty: float | None = Field(default=None, ge=0, le=100)
    repeat_last_n: int | None = Field(default=None, ge=-1)  # -1 is the context

    unsupported: ClassVar = {"typical_p": (1,)}


class Function(Schema):
    name: ToolName
    description: str = ""
    parameters: JsonSchema = Field({})


class OllamaTool(Schema):
    function: Function


class CalledFunction(Schema):
    name: CalledName
    arguments: dict[str, Any] | str = Field({})


class OllamaCall(Schema):
    id: str = ""
    function: CalledFunction


class OllamaMessage(Schema):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Images = Field([], fail_fast=True)
    tool_calls: list[OllamaCall] = Field([], fail_fast=True)
    tool_name: str = ""
    tool_call_id: str = ""


class OllamaBody(ReplyBody):
    stream: bool = True
    options: ModelOptions = ModelOptions()
    format: Literal["", "json"] | JsonSchema = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: bool = True
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


class OllamaChatBody(OllamaBody):
    messages: list[OllamaMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[OllamaTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)


class GenerateBody(OllamaBody):
    prompt: str = ""
    system: str = ""
    images: Images = Field([], fail_fast=True)
    raw: bool = False

    unsupported: ClassVar = {"suffix": ("",), "template": ("",), "context": ([],)}
