"""The sizes in which the kernels read memory. kernels.h has their twins, and the order of the bytes."""

from typing import Any, NamedTuple

from gemma_engine.types import WeightType

PANEL_ROWS = 16  # rows of a matrix that are stored, and multiplied, together
BLOCK_COLUMNS = 32  # columns that share a quantisation scale
SLAB_RANK = PANEL_ROWS
PAGE_TOKENS = 16  # in a page of the cache
STATE_TABLE = 7  # numbers in a `StateTable`

# Of what one panel stores together. It is the last axis of a packed stack, and so tells the stack's type.
BLOCK_BYTES: dict[WeightType, int] = {
    "bf16": 1024,
    "q8": 544,
    "q4": 288,
    "q5_0": 352,
    "q4_k": 2304,
    "q5_k": 2816,
    "q6_k": 3360,
}
_TYPES = {size: type for type, size in BLOCK_BYTES.items()}


def type_of(packed: Any) -> WeightType:
    return _TYPES[packed.shape[-1]]


def stored_columns(type: WeightType) -> int:
    return 256 if type.endswith("_k") else BLOCK_COLUMNS


def half_fields(type: WeightType) -> int:
    """How many float16 each row has at the end of a quantised block."""
    return 2 if type in ("q4_k", "q5_k") else 1


class MixedStack(NamedTuple):
    """The matrices of a file that mixes types, between layers or between the parts of one matrix."""

    parts: tuple[tuple[Any, ...], ...]  # for each part, an ordinary stack of each type that it has
    places: Any  # int32 [layers, parts, 2]: which of all those stacks, and the index in it

    @property
    def stacks(self) -> list[Any]:
        return [stack for part in self.parts for stack in part]


class Updates(NamedTuple):
    """What LoRA adapters add to a stack of matrices, in slabs of `SLAB_RANK`, each `scale * up @ down`."""

    down: Any  # float16 [slabs, inputs, SLAB_RANK]
    up: Any  # float16 [panels, SLAB_RANK, PANEL_ROWS]
    slabs: Any  # int32 [slabs, 4]: the adapter, the first panel of outputs, their count, the first in `up`
    scales: Any  # float32 [slabs]
    starts: Any  # int32 [layers + 1]: where each layer's slabs begin
