"""How a model is run. Each option here is also a keyword of `Engine.load`, a key of a config, and a flag."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from gemma_engine.errors import ModelError
from gemma_engine.types.model import Precision

USUAL_STEP_TOKENS = 256
USUAL_PREFIX_TOKENS = 32_768  # for what is sized by the prefix cache, but should not grow with the machine


@dataclass(frozen=True)
class Flag:
    """An option as the command line shows it. A switch is on by default, so its flag and text turn it off."""

    text: str
    metavar: str = "N"
    is_path: bool = False  # replicas have another current folder, so it is made absolute


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_Name = Annotated[str, Field(min_length=1)]
_Place = Annotated[_Name, BeforeValidator(_path_as_text)]
_Folder = Annotated[_Place, AfterValidator(lambda path: str(Path(path).expanduser().absolute()))]
_Size = Annotated[ByteSize, Field(gt=0)]


class EngineOptions(BaseModel):
    """`None` leaves the choice to the engine."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    precision: Annotated[Literal["auto", Precision], Flag("of the weights in memory")] = "auto"
    bf16_dots: Annotated[bool, Flag("multiply bf16 weights in float32, without rounding activations")] = True
    ops: Annotated[
        Literal["native", "reference"],
        Flag("reference is plain JAX, and many times slower"),
    ] = "native"
    threads: Annotated[
        PositiveInt | None,
        Flag(
            "for each replica (default: as `plan` would choose; with --replicas, an equal share of the cores)"
        ),
    ] = None
    max_context: Annotated[
        PositiveInt | None,
        Flag("tokens of prompt and reply (default: the model's, if memory allows)"),
    ] = None
    max_batch: Annotated[PositiveInt, Flag("replies running at once in each replica")] = 64
    step_tokens: Annotated[
        PositiveInt | None,
        Flag("tokens in one step; longer prompts are read in chunks (default: 256 to 1024, by the threads)"),
    ] = None
    token_gap_ms: Annotated[
        PositiveInt,
        Flag("the longest that reading prompts should keep a stream waiting"),
    ] = 500
    cache_bytes: Annotated[
        _Size | None,
        Flag("each replica's attention cache, such as 4GiB, which then grows no further", "SIZE"),
    ] = None
    memory_share: Annotated[
        _Size | None,
        Flag(
            "that a replica may fill with earlier prompts, all told (default: as its share of cores)", "SIZE"
        ),
    ] = None
    prefix_cache: Annotated[bool, Flag("do not reuse earlier prompts' cache")] = True
    prefix_cache_tokens: Annotated[
        PositiveInt | None,
        Flag("of earlier prompts, that the cache grows in order to keep (default: all that fit)"),
    ] = None
    prefix_store: Annotated[
        _Folder | None,
        Flag("keep the prefix cache in this folder too, for other replicas and later runs", "FOLDER"),
    ] = None
    prefix_store_bytes: Annotated[
        _Size,
        Flag("the most that all models may keep there (default: 64GiB)", "SIZE"),
    ] = ByteSize(64 << 30)
    prefix_store_days: Annotated[PositiveFloat, Flag("how long a prefix stays there after its last use")] = 7
    screened_head: Annotated[bool, Flag("always compute the whole output head")] = True
    speculation: Annotated[bool, Flag("do not guess ahead, from the prompt or with a drafter")] = True
    draft_model: Annotated[
        _Place | None,
        Flag("a small model with the same tokenizer, to guess ahead", "M"),
    ] = None
    drafter: Annotated[bool, Flag("leave out a drafter that came with the model")] = True
    decision_head: Annotated[
        _Place | None,
        Flag("a trained head for decisions (default: the output head's own rows)", "FOLDER", is_path=True),
    ] = None
    introspection: Annotated[bool, Flag("refuse requests for the lens or for interventions")] = True
    lens: Annotated[
        _Place | None,
        Flag("a Jacobian lens, from `gemma-serve lens`", "FILE", is_path=True),
    ] = None
    adapters: Annotated[
        dict[_Name, _Place],
        Flag("a LoRA, as a PEFT folder, a Hugging Face id or a GGUF file; may be repeated", "NAME=PATH"),
    ] = {}
    images: Annotated[bool, Flag("leave the vision tower out")] = True
    audio: Annotated[bool, Flag("leave the audio tower out")] = True
    mmproj: Annotated[
        _Place | None,
        Flag("the towers, as a GGUF file (default: the model's, or one beside it)", "FILE"),
    ] = None

    @model_validator(mode="after")
    def _check_switches(self) -> Self:
        for thing, given, switch in (
            ("A draft model", self.draft_model, "speculation"),
            ("An mmproj file", self.mmproj and not self.audio, "images"),
            ("A lens", self.lens, "introspection"),
            ("A prefix store", self.prefix_store, "prefix_cache"),
        ):
            if given and not getattr(self, switch):
                raise ValueError(
                    f"{thing} is of no use with {switch} switched off. Leave out one of the two."
                )
        if self.prefix_store and self.ops == "reference":
            raise ValueError("A prefix store needs the same bits in every run, which the reference ops lack.")
        return self

    @property
    def step_size(self) -> int:
        """`step_tokens`, which a memory plan settles."""
        return self.step_tokens or USUAL_STEP_TOKENS

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        """Raises `ModelError`, which names the first fault."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
        if not fault["loc"]:  # two options disagree
            raise ModelError(str(fault["ctx"]["error"]))
        raise ModelError(f"{fault['loc'][0]} cannot be {fault['input']!r}: {fault['msg']}.")

    def replace(self, **changes: Any) -> Self:
        return self.parse(dict(self) | changes)
