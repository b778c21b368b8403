"""How an engine is set up, and how loaded it is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gemma_engine.errors import ModelError
from gemma_engine.types.model import PRECISIONS, Precision


@dataclass(frozen=True)
class EngineOptions:
    """How a model is run. `None` leaves the choice to the engine."""

    precision: Precision | Literal["auto"] = "auto"
    ops: Literal["native", "reference"] = "native"
    threads: int | None = None  # default: the physical cores that this process may use
    max_context: int | None = None  # default: the model's own, where memory allows
    max_batch: int = 64  # sequences running at once
    step_tokens: int = 256  # tokens in one step; longer prompts are read in chunks
    cache_bytes: int | None = None  # of all the cache's pages
    prefix_cache: bool = True
    prefix_cache_tokens: int = 32_768  # of earlier prompts, that the cache takes more memory in order to keep
    screened_head: bool = True
    speculation: bool = True
    draft_model: str | None = None  # a small model with the same tokenizer, named as the model is
    drafter: bool = True  # without a draft_model, whether to use one that was published with the model
    decision_head: str | None = None  # a folder with a trained readout; default: the output head's own rows
    introspection: bool = True  # whether requests may watch layers and intervene
    lens: str | None = None  # a file with a Jacobian lens
    token_gap_ms: int = 500  # how long a step should take at most, while streams wait for it
    adapters: Mapping[str, str] = field(default_factory=dict, hash=False)  # by name, each given as a model is
    images: bool = True  # whether to load the vision tower, if the model has one
    mmproj: str | None = None  # a GGUF file with the tower; default: the model's own, or the one beside it

    def __post_init__(self) -> None:
        for name, choices in (
            ("precision", ("auto", *PRECISIONS)),
            ("ops", ("native", "reference")),
        ):
            if getattr(self, name) not in choices:
                raise ModelError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        for name in (
            "threads",
            "max_context",
            "max_batch",
            "step_tokens",
            "token_gap_ms",
            "cache_bytes",
            "prefix_cache_tokens",
        ):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value > 0):
                raise ModelError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        if not all(isinstance(name, str) and name for name in self.adapters):
            raise ModelError("Each adapter needs a name.")
        if self.draft_model and not self.speculation:
            raise ModelError(
                "A draft model is of no use with speculation switched off. Leave out one of the two."
            )
        if self.mmproj and not self.images:
            raise ModelError(
                "An mmproj file is of no use with images switched off. Leave out one of the two."
            )
        if self.lens and not self.introspection:
            raise ModelError("A lens is of no use with introspection switched off. Leave out one of the two.")


@dataclass(frozen=True)
class EngineStats:
    """A snapshot of an engine's load."""

    running: int
    waiting: int
    pages: int
    free_pages: int  # counts pages that only the prefix cache still remembers
    preemptions: int
    encoded_views: int = 0  # that the vision tower has computed
