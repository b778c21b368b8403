"""An array that a decoder or a tower reads, and the stored tensors that it is made of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gemma_engine.kernels.layout import BLOCK_COLUMNS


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


@dataclass(frozen=True)
class Weight:
    """Its parts are joined along their first axis, so that one product serves them all."""

    parts: Mapping[str, tuple[int, ...]]  # shapes, by the role that `tensor_names` knows
    axes: tuple[Axis, ...] | None = None  # if its one part is stored smaller than that
    interleaved: bool = False  # the parts take turns, a panel of rows each
    is_gain: bool = False  # of a norm, which a family may store less one
    is_bound: bool = False  # of a clamp, so that it may be infinite
    is_sensitive: bool = False  # it stays bf16 at every precision, and is for `Ops.precise`
    needs_q8: bool = False  # it is small, and rounding it to four bits would cost much accuracy
    experts: int = 1  # whose matrices lie one above the other in it
    share_read: float = 1.0  # by one token
    typical: float = 1.0  # what a random model has in a vector

    @property
    def shape(self) -> tuple[int, ...]:
        """(outputs, inputs) for a matrix, which is packed. A vector stays float32."""
        first, *_ = self.parts.values()
        return sum(shape[0] for shape in self.parts.values()), *first[1:]

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    def stored_shape(self, role: str) -> tuple[int, ...]:
        return tuple(len(axis.places) for axis in self.axes) if self.axes else self.parts[role]


class Stack(NamedTuple):
    """One array: a weight of each of these layers. One that belongs to no layer is filed under layer 0."""

    weight: Weight
    layers: tuple[int, ...] = (0,)


def padded_weights(axes: tuple[Axis, ...], *names: str, **traits: Any) -> dict[str, Weight]:
    shape = tuple(axis.size for axis in axes)
    return {name: Weight({name: shape}, axes, **traits) for name in names}


def biased_weights(axes: tuple[Axis, ...], *names: str) -> dict[str, Weight]:
    """Matrices, or the gains of LayerNorms, each with its bias."""
    biases = (f"{name}_bias" for name in names)
    return padded_weights(axes, *names) | padded_weights(axes[:1], *biases, typical=0.0)


def tower_stacks(outer: Mapping[str, Weight], of_layer: Mapping[str, Weight], depth: int) -> dict[str, Stack]:
    """The outer weights are few, and every input goes through them, so they are never quantised."""
    stacks = {name: Stack(replace(weight, is_sensitive=True)) for name, weight in outer.items()}
    return stacks | {name: Stack(weight, tuple(range(depth))) for name, weight in of_layer.items()}
