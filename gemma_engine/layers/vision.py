"""What a family's vision tower supplies, and the few blocks that only towers have.

Shapes: R rows, one for each patch; D the tower's width. The patches of a cell are neighbours.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import reduce
from operator import add
from typing import TYPE_CHECKING

from gemma_engine.layers.context import TowerContext
from gemma_engine.layers.norm import add_residual
from gemma_engine.layers.weight import Stack, Weight, tower_stacks
from gemma_engine.ops import Lazy
from gemma_engine.types import LayerSpec, TowerConfig

if TYPE_CHECKING:
    from jax import Array

SLICE_ROWS = 256  # at most: enough to multiply at full speed, in a small part of a prompt step's time


class TowerLayers(ABC):
    """A layer is given in two halves, since all of a view's keys must exist before any patch attends."""

    @abstractmethod
    def outer_weights(self, config: TowerConfig) -> dict[str, Weight]:
        """Those that belong to no layer."""

    def layer_weights(self, config: TowerConfig) -> dict[str, Weight]:
        return {}

    @abstractmethod
    def enter(self, ctx: TowerContext, pixels: Array) -> Lazy:
        """From values of 0 to 255, by row, column and channel, to the stream."""

    @abstractmethod
    def pool(self, ctx: TowerContext, x: Array) -> Lazy:
        """From the stream to a row for each cell."""

    @abstractmethod
    def project(self, ctx: TowerContext, cells: Lazy) -> Lazy:
        """To soft tokens. `ctx.rows` counts cells."""

    def layer_spec(self, config: TowerConfig) -> LayerSpec:
        """This and the two halves are only for a tower that has layers."""
        raise NotImplementedError

    def before_attention(self, ctx: TowerContext, x: Array) -> Lazy:
        """Queries, keys and values."""
        raise NotImplementedError

    def after_attention(self, ctx: TowerContext, x: Array, attended: Array) -> Lazy:
        raise NotImplementedError

    def stacks(self, config: TowerConfig) -> dict[str, Stack]:
        return tower_stacks(self.outer_weights(config), self.layer_weights(config), config.num_layers)


def slice_rows(config: TowerConfig) -> int:
    """Whole cells."""
    return max(1, SLICE_ROWS // config.cell**2) * config.cell**2


def add_positions(ctx: TowerContext, x: Lazy, indices: Array) -> Lazy:
    return add_residual(ctx, x, ctx.ops.embed(ctx.weights["positions"], indices, ctx.rows, scale=1.0))


def signed(pixels: Array) -> Array:
    return (pixels - 127.5) * (1 / 127.5)


def cell_sums(x: Array, cell: int) -> Array:
    """Added one by one, since XLA would choose a reduction's order by the CPU."""
    return reduce(add, (x[index :: cell**2] for index in range(cell**2)))
