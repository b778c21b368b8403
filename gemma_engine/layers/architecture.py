"""A config joined to its family's layer: which arrays the model has, and which of them each layer reads."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from gemma_engine.layers.context import DecoderContext
from gemma_engine.layers.encoder import encoder_weights
from gemma_engine.layers.norm import norm_weights
from gemma_engine.layers.weight import Stack, Weight
from gemma_engine.ops import Lazy, PagedCache
from gemma_engine.types import LayerSpec, ModelConfig

if TYPE_CHECKING:
    from jax import Array


LAYER_TABLE = "layer_embeddings"  # its row for a token and a layer is token * layers + layer
TABLES = ("embedding", "head", LAYER_TABLE)  # matrices with rows for each token


@dataclass(frozen=True)
class Architecture:
    """Layers whose weights have equal shapes share their stacks, even if they differ in window or RoPE."""

    config: ModelConfig
    layer_weights: Callable[[int, LayerSpec], dict[str, Weight]]  # given the model's width
    forward: Callable[[DecoderContext, Array, PagedCache], tuple[Lazy, PagedCache]]  # of one layer

    @property
    def head(self) -> str:
        """The array that gives the logits."""
        return "embedding" if self.config.tied_head else "head"

    @cached_property
    def outer_weights(self) -> dict[str, Weight]:
        """Those that belong to no layer."""
        config = self.config
        shapes = {}
        if columns := config.layers[0].per_layer_width:
            shapes[LAYER_TABLE] = config.vocab_size * len(config.layers), columns
        shapes |= dict.fromkeys(("embedding", self.head), (config.vocab_size, config.width))
        if config.target_width:
            shapes["from_target"] = config.width, 2 * config.target_width
            shapes["to_target"] = config.target_width, config.width
        matrices = {name: Weight({name: shape}) for name, shape in shapes.items()}
        if config.encoder:
            return matrices | encoder_weights(config.width, config.encoder)
        return matrices | norm_weights(config.width, "final_norm")

    @cached_property
    def stacks(self) -> dict[str, Stack]:
        """Every array of the model, by name."""
        config = self.config
        stacks = {name: Stack(weight) for name, weight in self.outer_weights.items()}
        for spec in config.distinct_specs:
            layers = tuple(
                i for i, other in enumerate(config.layers) if self._shape_of[other] == self._shape_of[spec]
            )
            weights = self.layer_weights(config.width, spec)
            stacks |= {array: Stack(weights[name], layers) for name, array in self.arrays_of(spec).items()}
        return stacks

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(stack.weight.shape) * len(stack.layers) for stack in self.stacks.values())

    def arrays_of(self, spec: LayerSpec) -> dict[str, str]:
        """For each weight of such a layer, the name of its array: "qkv", or "qkv.1" for a second shape."""
        suffix = f".{self._shape_of[spec]}" if self._shape_of[spec] else ""
        return {name: name + suffix for name in self.layer_weights(self.config.width, spec)}

    @cached_property
    def index_in_stack(self) -> list[int]:
        return _count_earlier_equals([self._shape_of[spec] for spec in self.config.layers])

    @cached_property
    def index_in_cache(self) -> list[int]:
        """Of the layers that write to it, which come before any that share."""
        return _count_earlier_equals([spec.cache for spec in self.config.layers])

    @cached_property
    def _shape_of(self) -> dict[LayerSpec, int]:
        """Equal numbers for specs with equal weights, counting from 0."""
        weights = {spec: self.layer_weights(self.config.width, spec) for spec in self.config.distinct_specs}
        declared = list(weights.values())
        distinct = [each for i, each in enumerate(declared) if each not in declared[:i]]
        return {spec: distinct.index(each) for spec, each in weights.items()}


def _count_earlier_equals(items: list[object]) -> list[int]:
    return [items[:index].count(item) for index, item in enumerate(items)]
