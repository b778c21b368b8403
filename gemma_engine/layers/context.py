"""All that a block needs to know of the layer that it is part of. A block never changes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from gemma_engine.ops import Batch, Int, Linear, Ops, RowLoras
from gemma_engine.types import AudioConfig, LayerSpec, ModelConfig, TowerConfig

if TYPE_CHECKING:
    from jax import Array


@dataclass(frozen=True, kw_only=True)
class LayerContext:
    """What decoders and towers have in common, which is enough for products and norms."""

    config: ModelConfig | TowerConfig | AudioConfig
    ops: Ops
    weights: Mapping[str, Array]  # whole stacks, by the names that were declared
    layer: Int  # its index in those stacks
    rows: Int  # how many to compute
    loras: Mapping[str, RowLoras] = field(default_factory=dict)  # for the weights that adapters change

    def linear(self, name: str) -> Linear:
        return Linear(self.weights[name], self.loras.get(name))


class PerLayerInputs(NamedTuple):
    """What a layer with embeddings of its own reads of the step's tokens."""

    embedded: Array  # [T, D], the input of the first layer
    table: Array
    table_rows: Array  # [T]


@dataclass(frozen=True, kw_only=True)
class DecoderContext(LayerContext):
    config: ModelConfig
    spec: LayerSpec
    batch: Batch
    rotations: Array
    layer_in_cache: Int
    output_rows: Int  # the first so many are those whose output of this layer is used
    per_layer_inputs: PerLayerInputs | None = None


@dataclass(frozen=True, kw_only=True)
class TowerContext(LayerContext):
    config: TowerConfig
    x_positions: Array  # of each row, in patches
    y_positions: Array


@dataclass(frozen=True, kw_only=True)
class AudioContext(LayerContext):
    config: AudioConfig


def outputs_only(ctx: DecoderContext) -> DecoderContext:
    """For the rest of a layer, once it has cached its rows. That is all that later tokens need of some."""
    return replace(ctx, rows=ctx.output_rows)
