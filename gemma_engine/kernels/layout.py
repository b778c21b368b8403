"""The sizes in which the kernels read memory. kernels.h has their twins, and the order of the bytes."""

from typing import Any, NamedTuple

from gemma_engine.types import WeightType

PANEL_ROWS = 16  # rows of a matrix that are stored, and multiplied, together
BLOCK_COLUMNS = 32  # columns that share a quantisation scale
INT8_COLUMNS = 128  # and that do in the int8 precision
LORA_RANK = PANEL_ROWS
PAGE_TOKENS = 16  # in a page of the cache
SCALE_SHORTS = 2  # the room for the scale of a key or a value, after its 16-bit numbers
STEP_SNAPSHOTS = 2  # of one sequence's state, that a step can take
STATE_TABLE = 3 + 2 * STEP_SNAPSHOTS  # numbers in a `StateTable`


# Of the int8 precision, which int8.h explains.
INT8_LONGEST_INPUT_RUN = 168
INT8_LONGEST_WEIGHT_RUN = 190
INT8_SIGNS = [(-1) ** (k & k >> 1).bit_count() for k in range(INT8_COLUMNS)]


def page_shape(kv_heads: int, head_dim: int) -> tuple[int, ...]:
    """Of one layer's keys and values."""
    return kv_heads, 2, PAGE_TOKENS, head_dim + SCALE_SHORTS


class Block(NamedTuple):
    """What one panel stores together."""

    size: int  # in bytes. It is the last axis of a packed stack, and so tells the stack's type
    columns: int
    half_fields: int  # how many float16 each row has at the end


BLOCKS: dict[WeightType, Block] = {
    "bf16": Block(1024, 32, 0),
    "int8": Block(2112, INT8_COLUMNS, 0),
    "q8": Block(544, 32, 1),
    "q4": Block(288, 32, 1),
    "q4_1": Block(320, 32, 2),
    "q5_0": Block(352, 32, 1),
    "q5_1": Block(384, 32, 2),
    "mxfp4": Block(272, 32, 0),
    "iq4_nl": Block(576, 64, 2),
    "iq4_xs": Block(2208, 256, 1),
    "q3_k": Block(1824, 256, 1),
    "iq3_s": Block(1760, 256, 1),
    "q4_k": Block(2304, 256, 2),
    "q5_k": Block(2816, 256, 2),
    "q6_k": Block(3360, 256, 1),
}
_TYPES = {block.size: type for type, block in BLOCKS.items()}


def type_of(packed: Any) -> WeightType:
    return _TYPES[packed.shape[-1]]


def stored_columns(type: WeightType) -> int:
    return BLOCKS[type].columns


class MixedStack(NamedTuple):
    """The matrices of a file that mixes types, between layers or between the parts of one matrix."""

    parts: tuple[tuple[Any, ...], ...]  # for each part, an ordinary stack of each type that it has
    places: Any  # int32 [layers, parts, 2]: which of all those stacks, and the index in it

    @property
    def stacks(self) -> list[Any]:
        return [stack for part in self.parts for stack in part]


class PackedLoras(NamedTuple):
    """What LoRA adapters add to a stack of matrices, in terms of `LORA_RANK`, each `scale * up @ down`."""

    down: Any  # float16 [terms, inputs, LORA_RANK]
    up: Any  # float16 [panels, LORA_RANK, PANEL_ROWS]
    terms: Any  # int32 [terms, 4]: the adapter, the first panel of outputs, their count, the first in `up`
    scales: Any  # float32 [terms]
    starts: Any  # int32 [layers + 1]: where each layer's terms begin
