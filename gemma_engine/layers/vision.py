"""What a family's vision tower is written against: its weights' axes, and the context of one slice.

Shapes: R rows, one for each patch; D the tower's width. The patches of a cell are neighbours.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, NamedTuple

from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.layers.architecture import Stack
from gemma_engine.layers.weight import Weight
from gemma_engine.ops import Int, Ops
from gemma_engine.types import LayerSpec, TowerConfig

if TYPE_CHECKING:
    from jax import Array

SLICE_ROWS = 256  # at most: enough to multiply at full speed, in a small part of a prompt step's time


class Axis(NamedTuple):
    """Towers have sizes that the kernels do not take, such as 72 and 4304, so zeros fill an axis up."""

    size: int  # as it is packed
    places: Sequence[int]  # of each stored index

    @classmethod
    def of(cls, stored: int, multiple: int = BLOCK_COLUMNS) -> Axis:
        return cls(stored + -stored % multiple, range(stored))

    def times(self, count: int) -> Axis:
        """So many of them, end to end."""
        places = [index * self.size + place for index in range(count) for place in self.places]
        return Axis(Axis.of(count * self.size).size, places)


class TowerWeight(NamedTuple):
    axes: tuple[Axis, ...]  # outputs and inputs, or the one of a vector
    is_layered: bool = True
    is_sensitive: bool = False  # it stays bf16 at every precision
    typical: float = 1.0  # what a random model has in a vector
    offset: float = 0.0  # to be added to what is stored, except in a GGUF


@dataclass(frozen=True)
class TowerContext:
    config: TowerConfig
    ops: Ops
    weights: Mapping[str, Array]  # whole stacks
    layer: Int  # 0 outside the layers
    rows: Int
    x_positions: Array  # [R], in patches
    y_positions: Array

    def linear(self, x: Array, name: str, gelu: bool = False) -> Array:
        """With the matrix's bias, if it has one."""
        x = self.ops.linear(x, self.weights[name], self.layer, self.rows)
        biases = self.weights.get(f"{name}_bias")
        return x if biases is None else self.ops.add_bias(x, biases, self.layer, self.rows, gelu=gelu)

    def layer_norm(self, x: Array, name: str, eps: float | None = None) -> Array:
        gains, biases = self.weights[name], self.weights[f"{name}_bias"]
        return self.ops.layer_norm(x, gains, biases, self.layer, self.rows, eps=eps or self.config.norm_eps)

    def rms_norm(self, x: Array, name: str | None = None) -> Array:
        """With no name, it has no gain, and is outside the layers."""
        gains = self.weights[name] if name else x.__array_namespace__().ones((1, x.shape[1]))
        return self.ops.rms_norm(x, gains, self.layer, self.rows, eps=self.config.norm_eps)

    def add(self, x: Array, update: Array, norm: str | None = None) -> Array:
        gains = self.weights[norm] if norm else None
        return self.ops.add_residual(x, update, gains, self.layer, self.rows, eps=self.config.norm_eps)

    def add_positions(self, x: Array, indices: Array) -> Array:
        return self.add(x, self.ops.embed(self.weights["positions"], indices, self.rows, scale=1.0))


class TowerLayers(ABC):
    """A layer is given in two halves, since all of a view's keys must exist before any patch attends."""

    @abstractmethod
    def weights(self, config: TowerConfig) -> dict[str, TowerWeight]: ...

    @abstractmethod
    def enter(self, tower: TowerContext, pixels: Array) -> Array:
        """From values of 0 to 255, by row, column and channel, to the stream."""

    @abstractmethod
    def pool(self, tower: TowerContext, x: Array) -> Array:
        """From the stream to a row for each cell."""

    @abstractmethod
    def project(self, tower: TowerContext, cells: Array) -> Array:
        """To soft tokens. `tower.rows` counts cells."""

    def attention(self, config: TowerConfig) -> LayerSpec:
        """This and the two halves are only for a tower that has layers."""
        raise NotImplementedError

    def before_attention(self, tower: TowerContext, x: Array) -> Array:
        """Queries, keys and values."""
        raise NotImplementedError

    def after_attention(self, tower: TowerContext, x: Array, attended: Array) -> Array:
        raise NotImplementedError

    def stacks(self, config: TowerConfig) -> dict[str, Stack]:
        return {
            name: Stack(
                Weight(
                    {name: tuple(axis.size for axis in each.axes)},
                    is_sensitive=each.is_sensitive,
                    typical=each.typical,
                ),
                tuple(range(config.layers if each.is_layered else 1)),
            )
            for name, each in self.weights(config).items()
        }


def slice_rows(config: TowerConfig) -> int:
    """Whole cells."""
    return max(1, SLICE_ROWS // config.cell**2) * config.cell**2


def outside_layers(weights: Mapping[str, TowerWeight]) -> dict[str, TowerWeight]:
    """They are a small part of a tower, and every patch goes through them, so they are not quantised."""
    return {name: each._replace(is_layered=False, is_sensitive=True) for name, each in weights.items()}


def biased(name: str, *axes: Axis) -> dict[str, TowerWeight]:
    """A matrix, or the gain of a LayerNorm."""
    return {name: TowerWeight(axes), f"{name}_bias": TowerWeight(axes[:1], typical=0.0)}


def signed(pixels: Array) -> Array:
    return (pixels - 127.5) * (1 / 127.5)


def cell_sums(x: Array, cell: int) -> Array:
    """Added one by one, since XLA would choose a reduction's order by the CPU."""
    return reduce(add, (x[index :: cell**2] for index in range(cell**2)))


def joined(*parts: Array) -> Array:
    return parts[0].__array_namespace__().concat(parts, axis=1)
