"""The one description of a service. A Serve config's `args` and the command line's flags both fill it."""

from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from gemma_engine.spec import EngineOptions, Precision

_SIZES = ("270m", "1b", "4b", "12b", "27b")
_DEFAULTS = EngineOptions()


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelSettings(_Closed):
    """One served model. The fields after `replicas` are `EngineOptions`, and apply to each replica."""

    model: str = Field(min_length=1)
    name: str | None = Field(None, min_length=1)
    replicas: PositiveInt = 1
    precision: Precision | Literal["auto"] = _DEFAULTS.precision
    ops: Literal["native", "reference"] = _DEFAULTS.ops
    threads: PositiveInt | None = None
    max_context: PositiveInt | None = None
    max_batch: PositiveInt = _DEFAULTS.max_batch
    step_tokens: PositiveInt = _DEFAULTS.step_tokens
    cache_bytes: Annotated[ByteSize, Field(gt=0)] | None = None  # a number, or text such as "4GiB"
    prefix_cache: bool = _DEFAULTS.prefix_cache
    screened_head: bool = _DEFAULTS.screened_head
    speculation: bool = _DEFAULTS.speculation

    @property
    def served_name(self) -> str:
        """What requests call this model."""
        if self.name:
            return self.name
        if self.model.lower() in _SIZES:
            return f"gemma-3-{self.model.lower()}-it"
        path = Path(self.model).expanduser()
        if path.is_absolute() or path.exists():
            return path.absolute().name.removesuffix(".gguf")
        return self.model

    @property
    def engine_options(self) -> EngineOptions:
        return EngineOptions(**self.model_dump(include={field.name for field in fields(EngineOptions)}))


class Address(_Closed):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)


class Settings(_Closed):
    models: list[ModelSettings] = Field(min_length=1)
    batch_size: PositiveInt = 32  # prompts in one call from the router to a replica
    batch_wait_ms: float = Field(5, ge=0)  # how long a batch stays open while every replica is busy
    max_queue: NonNegativeInt = 4096  # HTTP requests that may wait for each model
    listen: Address | None = None  # the router takes HTTP here itself, bypassing Serve's proxy

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        name, count = Counter(model.served_name for model in self.models).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} models are called {name!r}: give each its own `name`")
        return self
