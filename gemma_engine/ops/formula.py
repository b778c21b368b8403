"""Row-by-row arithmetic that has been asked for, but is left to the kernel that reads its result.

Apart, each norm and sum would be a job of its own, and every job makes all threads wait for the slowest. A
formula that several kernels read is worked out by each, which costs less than that and gives the same bits.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from jax import Array


class Kind(IntEnum):
    """kernels.h says what each does."""

    LOAD = 0
    ADD = auto()
    JOIN = auto()
    GATE = auto()
    RMS_NORM = auto()
    LAYER_NORM = auto()
    ADD_BIAS = auto()
    ACTIVATE = auto()
    SCALE = auto()
    MULTIPLY = auto()
    MULTIPLY_ALL = auto()
    CLIP = auto()


class Step(NamedTuple):
    kind: Kind
    buffers: tuple[Any, ...] = ()  # a table to load; or stacks of vectors, each followed by its layer
    number: float = 0


@dataclass(frozen=True)
class Formula:
    shape: tuple[int, ...]
    steps: tuple[Step, ...]  # in postfix order

    @classmethod
    def of(cls, x: Array | Formula) -> Formula:
        return x if isinstance(x, Formula) else cls(x.shape, (Step(Kind.LOAD, (x,)),))

    def then(self, kind: Kind, *buffers: Any, number: float = 0) -> Formula:
        return Formula(self.shape, (*self.steps, Step(kind, buffers, number)))

    def combine(self, kind: Kind, later: Array | Formula, number: float = 0) -> Formula:
        rows, width = self.shape
        shape = rows, width + later.shape[1] if kind == Kind.JOIN else width
        return Formula(shape, (*self.steps, *Formula.of(later).steps, Step(kind, number=number)))
