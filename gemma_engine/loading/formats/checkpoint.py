"""A model whose headers have been read and checked, in terms that no longer depend on its format."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gemma_engine.layers import Architecture
from gemma_engine.loading.formats.lora import Lora
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.loading.formats.tower import StoredTower, no_tower
from gemma_engine.models import architecture_of
from gemma_engine.text import Tokenizer
from gemma_engine.types import Defaults, Embedder, ModelConfig, Sense

# Chat models' files often name only one of their ends as the end-of-sequence token.
END_PIECES = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_utterance>"}
)


class Dense(NamedTuple):
    """A layer that a pooled vector goes through."""

    weight: Tensor
    bias: Tensor | None = None
    has_tanh: bool = False


@dataclass(frozen=True, eq=False)
class Checkpoint:
    source: str
    config: ModelConfig
    defaults: Defaults
    stop_tokens: frozenset[int]
    load_tokenizer: Callable[[], Tokenizer] = field(repr=False)
    # By role and then layer. Empty for a random model.
    tensors: Mapping[str, Mapping[int, Tensor]] = field(default_factory=dict, repr=False)
    gain_offset: float = 0.0  # to be added to the stored norm weights
    files: Mapping[Path, str] = field(default_factory=dict, repr=False)  # `stamps` of the weights' files
    # By role and layer. They run beside the matrices, since rounding a sum would lose a small update.
    loras: Mapping[tuple[str, int], Lora] = field(default_factory=dict, repr=False)
    embedder: Embedder | None = None
    dense: tuple[Dense, ...] = field(default=(), repr=False)
    open_tower: Callable[[Sense], StoredTower] = field(default=no_tower, repr=False)
    find_drafter: Callable[[], Path | None] = field(default=lambda: None, repr=False)  # published with it
    changed_towers: tuple[Sense, ...] = ()  # by an adapter
    decision_head: str | None = None  # the folder with that of a model that only decides

    def merged(self) -> "Checkpoint":
        """With its updates added into its matrices."""
        tensors = {role: dict(by_layer) for role, by_layer in self.tensors.items()}
        for (role, layer), lora in self.loras.items():
            tensors[role][layer] = lora.added_to(tensors[role][layer])
        return (
            replace(self, source=f"{self.source} (merged)", tensors=tensors, loras={}) if self.loras else self
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.load_tokenizer()

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self.config)


def pooled_width(width: int, dense: Iterable[Dense]) -> int:
    for weight, bias, _ in dense:
        if weight.shape[1:] != (width,) or (bias and bias.shape != weight.shape[:1]):
            raise ValueError(f"{weight.name} has the shape {weight.shape}, but is given {width} values")
        width = weight.shape[0]
    return width


def stamps(paths: Iterable[Path]) -> dict[Path, str]:
    """For each file, a text that changes when the file does. The change time gives away `cp -p`."""
    stats = {path.resolve(): path.stat() for path in paths}
    return {path: f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}" for path, stat in stats.items()}


def with_bans(config: ModelConfig, tokens: Iterable[int]) -> ModelConfig:
    banned = sorted({int(token) for token in tokens if 0 <= token < config.vocab_size})
    return replace(config, banned_tokens=tuple(banned))
