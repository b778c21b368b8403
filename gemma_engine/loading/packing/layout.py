"""Which arrays a packed model has, at which precisions, and where each lies in one buffer."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import PANEL_ROWS
from gemma_engine.layers import Weight
from gemma_engine.layers.architecture import TABLES, Stack
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.tensors import FLOAT_TYPES
from gemma_engine.loading.packing.panels import BLOCK_BYTES, packed_shape
from gemma_engine.types import Precision

LAYOUT_VERSION = 1  # raise it whenever the same source would pack to other bytes
ALIGNMENT = 64


@dataclass(frozen=True)
class PackedLayout:
    shapes: dict[str, tuple[int, ...]]
    precisions: dict[str, Precision]  # of the matrices; the other arrays are float32

    @property
    def size(self) -> int:
        return sum(self._padded_bytes(name) for name in self.shapes)

    @property
    def precision(self) -> Precision:
        """The precision of most of the layers' weights."""
        blocks: Counter[Precision] = Counter()
        for name, precision in self.precisions.items():
            if name not in (*TABLES, "screen"):
                blocks[precision] += math.prod(self.shapes[name][:-1])
        return blocks.most_common(1)[0][0]

    def arrays(self, buffer: np.ndarray) -> dict[str, np.ndarray]:
        """Views of `size` bytes."""
        arrays, offset = {}, 0
        for name, shape in self.shapes.items():
            arrays[name] = np.ndarray(shape, self._dtype(name), buffer, offset)
            offset += self._padded_bytes(name)
        return arrays

    def _dtype(self, name: str) -> np.dtype:
        return np.dtype(np.uint8 if name in self.precisions else np.float32)

    def _padded_bytes(self, name: str) -> int:
        size = math.prod(self.shapes[name]) * self._dtype(name).itemsize
        return size + -size % ALIGNMENT


def packed_bytes(checkpoint: Checkpoint, precision: Precision | Literal["auto"]) -> int:
    """The memory that `load_weights` will take."""
    return plan_layout(checkpoint, precision).size


def plan_layout(checkpoint: Checkpoint, precision: Precision | Literal["auto"]) -> PackedLayout:
    if precision != "auto" and precision not in BLOCK_BYTES:
        raise ModelError(f"There is no precision {precision!r}. Choose auto, bf16, q8 or q4.")
    stacks, head = checkpoint.architecture.stacks, checkpoint.architecture.head
    matrices = {name: stack for name, stack in stacks.items() if stack.weight.is_matrix}
    types = {name: _stored_types(checkpoint, stack) for name, stack in matrices.items()}
    layer_types = {type for name in types if name not in TABLES for type in types[name]}
    shapes: dict[str, tuple[int, ...]] = {}
    precisions: dict[str, Precision] = {}
    for name, (weight, layers) in matrices.items():
        precisions[name] = _choose_precision(precision, types[name], name in TABLES, layer_types)
        shapes[name] = (len(layers), *packed_shape(weight.shape[0], weight.shape[1], precisions[name]))
    if precisions[head] == "q8":
        precisions["screen"], shapes["screen"] = "q4", (*shapes[head][:-1], BLOCK_BYTES["q4"])
    shapes |= {
        name: (len(layers), *weight.shape)
        for name, (weight, layers) in stacks.items()
        if name not in matrices
    }
    return PackedLayout(shapes, precisions)


def part_panels(weight: Weight, matrix: np.ndarray) -> dict[str, np.ndarray]:
    """The panels of one layer's packed matrix that hold each of its parts."""
    if weight.interleaved:
        return {role: matrix[turn :: len(weight.parts)] for turn, role in enumerate(weight.parts)}
    ends = np.cumsum([rows // PANEL_ROWS for rows, _ in weight.parts.values()])
    return dict(zip(weight.parts, np.split(matrix, ends[:-1]), strict=True))


def _stored_types(checkpoint: Checkpoint, stack: Stack) -> set[str]:
    roles = stack.weight.parts if checkpoint.tensors else ()
    return {checkpoint.tensors[role][layer].type for role in roles for layer in stack.layers}


def _choose_precision(
    asked: Precision | Literal["auto"], types: set[str], is_table: bool, layer_types: set[str]
) -> Precision:
    """For a stack that is stored in these `types`."""
    if asked == "q4" and is_table and types != {"Q4_0"}:
        return "q8"  # rounding the output head to four bits costs more than rounding the layers
    if asked != "auto":
        return asked
    if types == {"Q4_0"}:
        return "q4"
    if not types or not types <= FLOAT_TYPES.keys():
        return "q8"
    return "q8" if is_table and types != {"BF16"} and not layer_types <= FLOAT_TYPES.keys() else "bf16"
