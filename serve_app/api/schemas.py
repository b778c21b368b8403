"""The request bodies. Unknown fields are ignored; known ones that cannot be honoured are refused."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from gemma_engine.errors import RequestError

MAX_PROMPTS = 2048
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024


class Schema(BaseModel):
    model_config = ConfigDict(strict=True)

    # Fields that would change the answer, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name, neutral in cls.unsupported.items() if isinstance(data, dict) else ():
            if name in data and data[name] not in neutral:
                remedy = f"leave it out, or send {json.dumps(neutral[0])}" if neutral else "leave it out"
                raise RequestError(f"{name} is not supported: {remedy}", name, "unsupported_parameter")
        return data


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Schema):
    """What completions and chats have in common."""

    model: str | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # vLLM's clients switch it off with -1
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOP_STRINGS)
    ignore_eos: bool = False
    service_tier: str = "auto"  # "flex" yields to other work; the rest are all alike
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    unsupported: ClassVar = {
        "n": (1,),
        "best_of": (1,),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "logit_bias": ({},),
        "min_p": (0,),
        "min_tokens": (0,),
        "response_format": ({"type": "text"},),
        "stop_token_ids": ([],),
    }

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionBody(GenerationBody):
    prompt: list[str | list[int]] = Field(max_length=MAX_PROMPTS)
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True

    unsupported: ClassVar = GenerationBody.unsupported | {"suffix": ("",)}

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt_is_a_list(cls, prompt: Any) -> Any:
        if _is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and prompt and all(map(_is_prompt, prompt)):
            return prompt
        raise ValueError("must be a string, a list of one or more token ids, or a list of either")


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: str = ""

    unsupported: ClassVar = {"tool_calls": ([],), "function_call": ()}

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise ValueError('only parts of type "text" are supported, not images, audio or files')
        if not all(isinstance(part.get("text"), str) for part in content):
            raise ValueError('each part needs a string in "text"')
        return "\n".join(part["text"] for part in content)


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)

    unsupported: ClassVar = GenerationBody.unsupported | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "modalities": (["text"],),
        "audio": (),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) == {int})
