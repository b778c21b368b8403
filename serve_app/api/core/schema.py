"""What all bodies share. Unknown fields are ignored; known ones that cannot be honoured are refused."""

import json
import re
from datetime import date
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from gemma_engine.errors import RequestError
from gemma_engine.text.loops import LONGEST_PATTERN

MAX_LOGPROBS = 20
MAX_MESSAGES = 16384
MAX_TOOLS = 1024
MAX_PROMPTS = 2048  # times n
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

# Pydantic would also take a number, as seconds since 1970.
Date = Annotated[date, BeforeValidator(lambda given: date.fromisoformat(str(given)[:40]), date)]
JsonSchema = dict[str, Any]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
# Of a call in a history, which another model may have made up.
CalledName = Annotated[str, AfterValidator(lambda name: re.sub(r"[^A-Za-z0-9_.-]", "_", name[:128]) or "_")]
Truncation = Literal["auto", "disabled"]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, str | list[str]),
]


class Schema(BaseModel):
    model_config = ConfigDict(strict=True)

    # Fields that would change the answer, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _read_fields(cls, data: Any) -> Any:
        """A null field is an absent one. Inside a JSON schema, which is not a `Schema`, null is a value."""
        if not isinstance(data, dict):
            return data
        data = {name: value for name, value in data.items() if value is not None}
        for name, neutral in cls.unsupported.items():
            if name in data and data[name] not in neutral:
                remedy = f"leave it out, or send {json.dumps(neutral[0])}" if neutral else "leave it out"
                raise RequestError(f"{name} is not supported: {remedy}", name, "unsupported_parameter")
        return data


class ModelBody(Schema):
    model: str | None = None


class WorkBody(ModelBody):
    cache_salt: str = Field("", max_length=1024)
    service_tier: str = "auto"  # "flex" yields to other work; the rest are all alike
    today: Date | None = None  # for the chat template

    @property
    def is_flex(self) -> bool:
        return self.service_tier == "flex"


class RepetitionDetection(Schema):
    """As vLLM has it. A `max_pattern_size` of 0 switches it off."""

    max_pattern_size: int = Field(0, ge=0, le=LONGEST_PATTERN)
    min_pattern_size: int = Field(0, ge=0)
    min_count: int = Field(0, ge=0, le=1 << 20)

    @model_validator(mode="after")
    def _check(self) -> "RepetitionDetection":
        if self.max_pattern_size and (self.min_count < 2 or self.min_pattern_size > self.max_pattern_size):
            raise ValueError("min_count must be 2 or more, and min_pattern_size at most max_pattern_size")
        return self


class ReplyBody(WorkBody):
    """What every protocol's request for a reply may have, by these names."""

    stream: bool = False
    return_progress: bool = False  # in a stream, as llama-server does
    # vLLM's name, and llama-server's two. -1 sets none.
    thinking_token_budget: int | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices(
            "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"
        ),
    )
    end_loops: bool | None = None
    repetition_detection: RepetitionDetection | None = None


class SamplingBody(ReplyBody):
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # vLLM's clients switch it off with -1
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
