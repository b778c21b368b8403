"""A model's matrices as float32, a few rows at a time: from its file, or from what was packed of it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from gemma_engine.kernels.layout import PANEL_ROWS, type_of
from gemma_engine.loading import Checkpoint, Weights
from gemma_engine.loading.formats.tensors import Blocks
from gemma_engine.loading.packing.layout import part_panels
from gemma_engine.ops.unpacking import unpack
from gemma_engine.types import WeightType

ROWS_AT_ONCE = 2048

_unpack = jax.jit(unpack)


class Matrix(NamedTuple):
    read: Callable[[slice], np.ndarray]
    rows: int
    precision: WeightType | None  # None in a file

    def parts(self) -> Iterator[np.ndarray]:
        for first in range(0, self.rows, ROWS_AT_ONCE):
            yield self.read(slice(first, min(first + ROWS_AT_ONCE, self.rows)))

    def share(self, index: int, count: int) -> "Matrix":
        """One of so many matrices that lie end to end."""
        rows = self.rows // count
        first = self.rows // count * index
        return Matrix(
            lambda span: self.read(slice(first + span.start, first + span.stop)), rows, self.precision
        )


Matrices = Callable[[str, int], Matrix]  # by role and layer


def packed_matrices(checkpoint: Checkpoint, weights: Weights) -> Matrices:
    stacks = checkpoint.architecture.stacks

    def find(role: str, layer: int) -> Matrix:
        name, (weight, layers) = next(
            (name, stack)
            for name, stack in stacks.items()
            if role in stack.weight.parts and layer in stack.layers
        )
        panels = part_panels(weight, weights.arrays[name], layers.index(layer))[role]

        def read(rows: slice) -> np.ndarray:
            values = np.asarray(_unpack(panels[rows.start // PANEL_ROWS : -(-rows.stop // PANEL_ROWS)]))
            return values.reshape(-1, values.shape[-1])[: rows.stop - rows.start]

        return Matrix(read, weight.parts[role][0], type_of(panels))

    return find


def unrounded(packed: Matrices) -> Matrices:
    """The same weights, for an oracle that rounds neither activations nor its cache."""
    return lambda role, layer: packed(role, layer)._replace(precision=None)


def stored_matrices(checkpoint: Checkpoint, packed: Matrices) -> Matrices:
    """A random model has no file, and so is its own original."""

    def find(role: str, layer: int) -> Matrix:
        if not checkpoint.tensors:
            return unrounded(packed)(role, layer)
        tensor = checkpoint.tensors[role][layer]
        read_stored = tensor.open()

        def read(rows: slice) -> np.ndarray:
            values = tensor.decode(read_stored(rows))
            return (values.dequantise() if isinstance(values, Blocks) else values).astype(np.float32)

        return Matrix(read, packed(role, layer).rows, None)

    return find
