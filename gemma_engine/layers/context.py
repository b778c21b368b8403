"""All that a block needs to know of the layer that it is part of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from gemma_engine.ops import Batch, Int, LowRank, Ops, PagedCache
from gemma_engine.types import LayerSpec, ModelConfig

if TYPE_CHECKING:
    from jax import Array


class TokenInputs(NamedTuple):
    """What a layer with embeddings of its own reads of the step's tokens."""

    embedded: Array  # [T, D], the input of the first layer
    table: Array
    table_rows: Array  # [T]


@dataclass
class LayerContext:
    """`attention` or `delta_net` replaces `cache` and `rows`. The rest stays as it is through the layer."""

    config: ModelConfig
    spec: LayerSpec
    ops: Ops
    batch: Batch
    rotations: Array
    weights: Mapping[str, Array]  # whole stacks, by the names that the family declared
    index: Int  # of this layer in those stacks
    cache: PagedCache
    index_in_cache: Int
    rows: Int  # those that the next block must compute
    output_rows: Int  # those whose output of this layer is used
    tokens: TokenInputs | None = None
    low_ranks: Mapping[str, LowRank] = field(default_factory=dict)  # for the weights that adapters change
