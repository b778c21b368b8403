"""The one description of a service. A Serve config's `args` and the command line's flags both fill it."""

from collections import Counter
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from gemma_engine.loading.hubs import ollama_store
from gemma_engine.loading.hubs.sources import short_name
from gemma_engine.models import PRESETS
from gemma_engine.types import EngineOptions

LEAST_ROUTER_BYTES = 512 << 20

_Text = Annotated[str, Field(min_length=1)]
_Origin = Annotated[_Text, AfterValidator(lambda text: text.lower().rstrip("/"))]  # as browsers send it
_Model = Annotated[_Text, AfterValidator(short_name)]


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Autoscaling(_Closed):
    max_replicas: PositiveInt
    target_sequences: PositiveFloat | None = None  # running and waiting, per replica; default: max_batch / 2
    upscale_delay_s: NonNegativeFloat = 15
    downscale_delay_s: NonNegativeFloat = 600


class Scaling(_Closed):
    """How many replicas a model has, and how far they grow. A change of these leaves those that run alone."""

    replicas: PositiveInt = 1  # the fewest, if it scales
    autoscaling: Autoscaling | None = None
    on_demand: bool = False  # it has none until it is asked for
    idle_s: NonNegativeFloat = 300  # and none again after so long without a request
    memory_cap: Annotated[ByteSize, Field(gt=0)] | None = None  # lowers `memory_share` as they run

    @field_validator("replicas", mode="before")
    @classmethod
    def _point_to_on_demand(cls, replicas: object) -> object:
        if replicas in (0, "0"):
            raise ValueError("for a model with no replica until it is asked for, set on_demand (--on-demand)")
        return replicas


class _Replicated(Scaling):
    model: _Model
    name: _Text | None = None
    max_replicas_per_node: Annotated[int, Field(ge=1, le=100)] | None = None  # Serve allows no more
    pin_cores: bool | None = None  # default: unless other containers may be using them


class ModelSettings(EngineOptions, _Replicated):
    """One served model, and the options of each of its replicas."""

    @field_validator("draft_model")
    @classmethod
    def _shorten_draft_name(cls, name: str | None) -> str | None:
        return name and short_name(name)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.idle_s != Scaling.model_fields["idle_s"].default and not self.on_demand:
            raise ValueError("idle_s (--idle-s) is only for a model that is on_demand (--on-demand)")
        if self.most_replicas < self.replicas:
            raise ValueError(f"max_replicas is {self.most_replicas}, but replicas is {self.replicas}")
        return self

    @property
    def most_replicas(self) -> int:
        return self.autoscaling.max_replicas if self.autoscaling else self.replicas

    @property
    def served_name(self) -> str:
        """What requests call this model."""
        if self.name:
            return self.name
        if self.model.lower() in PRESETS:
            return PRESETS[self.model.lower()].served_name
        path = Path(self.model).expanduser()
        if path.is_absolute() or path.exists():
            return path.absolute().name.removesuffix(".gguf")
        return self.model.removeprefix(ollama_store.SCHEME)

    @property
    def engine_options(self) -> EngineOptions:
        return EngineOptions(**self.model_dump(include=set(EngineOptions.model_fields)))


class Address(_Closed):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)


class Batching(_Closed):
    """What the router's `user_config` can change without a restart."""

    batch_size: PositiveInt = 32  # prompts in one call from the router to a replica
    batch_wait_ms: NonNegativeFloat = 5  # how long a batch stays open while every replica is busy


class LiveSettings(Batching):
    """What a router takes on as it runs. A change of the other settings replaces the routers."""

    max_queue: NonNegativeInt = 4096  # HTTP requests that may wait, for each model, router and tier
    max_queue_tokens: PositiveInt = 8_000_000  # of their prompts, that no replica has cached
    today: date | None = None  # the date that chat templates see, in place of the router's clock
    thinking_budget: NonNegativeInt | None = None  # these two for requests that do not say
    end_loops: bool = False


class Settings(LiveSettings):
    models: list[ModelSettings] = Field(min_length=1)
    routers: PositiveInt = 1
    spread_routers: bool = False  # at most one to a node, on any node; else all are on the head
    router_bytes: Annotated[ByteSize, Field(ge=LEAST_ROUTER_BYTES)] | None = None  # for all its requests
    request_timeout_s: PositiveFloat = 3600
    # Where the routers find API keys. Never the keys themselves: `serve config` prints all of this.
    api_key_file: Path | None = None
    api_key_env: str | None = None
    no_auth: bool = False  # with no key, answer other machines too
    cors_origins: list[_Origin] = []
    listen: Address | None = None  # the router takes HTTP here itself, bypassing Serve's proxy

    @property
    def fixed_for_routers(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"models", *LiveSettings.model_fields})

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        name, count = Counter(
            name for model in self.models for name in (model.served_name, *model.adapters)
        ).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} models are called {name!r}: give each its own `name`")
        if self.listen and self.spread_routers:
            raise ValueError("`listen` needs its router on the head: leave it out, to use Serve's proxies")
        if self.listen and self.routers > 1:
            raise ValueError("several routers cannot share `listen`: leave it out, to use Serve's proxy")
        return self
