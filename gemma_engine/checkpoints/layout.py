"""Which arrays a packed model has, at which precisions, and where each lies in one buffer."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gemma_engine.checkpoints.checkpoint import Checkpoint, tensor_shapes
from gemma_engine.checkpoints.packing import BLOCK_BYTES, packed_shape
from gemma_engine.checkpoints.tensors import FLOAT_TYPES
from gemma_engine.errors import ModelError
from gemma_engine.spec import Precision

LAYOUT_VERSION = 1  # raise it whenever the same source would pack to other bytes
ALIGNMENT = 64

# The stored matrices that make up each packed one.
LAYER_STACKS = {
    "qkv": ("query", "key", "value"),
    "attention_out": ("attention_out",),
    "gate_up": ("gate", "up"),
    "down": ("down",),
}
TABLES = ("embedding", "head")


@dataclass(frozen=True)
class Layout:
    shapes: dict[str, tuple[int, ...]]
    precisions: dict[str, Precision]  # of the matrices; the other arrays are float32 gains

    @property
    def size(self) -> int:
        return sum(self._padded_bytes(name) for name in self.shapes)

    @property
    def precision(self) -> Precision:
        """The precision of most of the layers' weights."""
        blocks: Counter[Precision] = Counter()
        for name in LAYER_STACKS:
            blocks[self.precisions[name]] += math.prod(self.shapes[name][:-1])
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


def plan_layout(checkpoint: Checkpoint, precision: Precision | Literal["auto"]) -> Layout:
    if precision != "auto" and precision not in BLOCK_BYTES:
        raise ModelError(f"There is no precision {precision!r}. Choose auto, bf16, q8 or q4.")
    stored = tensor_shapes(checkpoint.config)
    shapes: dict[str, tuple[int, ...]] = {}
    precisions: dict[str, Precision] = {}
    for name, parts in ({table: (table,) for table in TABLES if table in stored} | LAYER_STACKS).items():
        count, (_, columns) = stored[parts[0]]
        rows = sum(stored[part][1][0] for part in parts)
        precisions[name] = _stack_precision(checkpoint, parts, precision)
        shapes[name] = (count, *packed_shape(rows, columns, precisions[name]))
    head = "head" if "head" in shapes else "embedding"
    if precisions[head] == "q8":
        precisions["screen"], shapes["screen"] = "q4", (*shapes[head][:-1], BLOCK_BYTES["q4"])
    shapes |= {name: (count, *shape) for name, (count, shape) in stored.items() if len(shape) == 1}
    return Layout(shapes, precisions)


def _stack_precision(
    checkpoint: Checkpoint, parts: tuple[str, ...], asked: Precision | Literal["auto"]
) -> Precision:
    def stored_types(*roles: str) -> set[str]:
        return {tensor.type for role in roles for tensor in checkpoint.tensors.get(role, ())}

    types, is_table = stored_types(*parts), parts[0] in TABLES
    if asked == "q4" and is_table and types != {"Q4_0"}:
        return "q8"  # rounding the output head to four bits costs more than rounding the layers
    if asked != "auto":
        return asked
    if types == {"Q4_0"}:
        return "q4"
    if not types or not types <= FLOAT_TYPES.keys():
        return "q8"
    layer_types = stored_types(*(role for roles in LAYER_STACKS.values() for role in roles))
    return "q8" if is_table and types != {"BF16"} and not layer_types <= FLOAT_TYPES.keys() else "bf16"
