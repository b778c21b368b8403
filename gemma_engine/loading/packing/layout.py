"""Which arrays a packed model has, of which types, and where each lies in one buffer."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Any, Literal, get_args

import gguf
import numpy as np

from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import BLOCKS, PANEL_ROWS, MixedStack, stored_columns, type_of
from gemma_engine.layers import Weight
from gemma_engine.layers.architecture import LAYER_TABLE, TABLES
from gemma_engine.layers.weight import Stack
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.tensors import FLOAT_TYPES
from gemma_engine.loading.formats.tower import StoredTower
from gemma_engine.loading.packing.panels import packed_shape
from gemma_engine.types import PRECISIONS, Precision, WeightType
from gemma_engine.types.model import GgufType

LAYOUT_VERSION = 2  # raise it whenever the same source would pack to other bytes
ALIGNMENT = 64
KEPT_TYPES: dict[str, WeightType] = {"Q4_0": "q4", **{type.upper(): type for type in get_args(GgufType)}}
SCREENED_SHARE = 0.1  # of the weights: a smaller q6_k head is not worth the memory of a screen

Arrays = dict[str, Any]  # each a NumPy array, or a `MixedStack` of them


StackTypes = list[list[WeightType]]  # of a stack of matrices, by part and then by layer


@dataclass(frozen=True)
class Slot:
    """One array in the buffer. A mixed stack has several."""

    shape: tuple[int, ...]
    dtype: Literal["uint8", "float32"]  # packed matrices, or vectors

    @property
    def padded_bytes(self) -> int:
        size = math.prod(self.shape) * np.dtype(self.dtype).itemsize
        return size + -size % ALIGNMENT


@dataclass(frozen=True)
class PackedLayout:
    storage: dict[str, Slot | MixedStack]  # of each array, in the order of the buffer
    shares_read: dict[str, float] = field(repr=False)  # of each stack, by one token
    experts: dict[str, int] = field(repr=False)  # in each matrix of each stack
    has_bf16: bool  # besides the sensitive matrices
    # By GGUF's name for a quantised type that is not kept, the bytes that it takes beyond its own.
    widened: Counter[str] = field(default_factory=Counter, repr=False)

    @property
    def slots(self) -> list[tuple[str, Slot]]:
        """Each with the name of its array."""
        return [
            (name, slot)
            for name, each in self.storage.items()
            for slot in (each.stacks if isinstance(each, MixedStack) else [each])
        ]

    @property
    def placed_slots(self) -> list[tuple[str, Slot, int]]:
        """And with its offset in the buffer."""
        offsets = accumulate((slot.padded_bytes for _, slot in self.slots), initial=0)
        return [(name, slot, offset) for (name, slot), offset in zip(self.slots, offsets, strict=False)]

    @property
    def key(self) -> str:
        """Equal for layouts that put the same things in the same places."""
        places = [each.places.tolist() for each in self.storage.values() if isinstance(each, MixedStack)]
        return repr((self.slots, places))

    @property
    def size(self) -> int:
        return sum(slot.padded_bytes for _, slot in self.slots)

    @property
    def sparse_bytes(self) -> int:
        """The start of the buffer: a table of which only the rows that are read take memory."""
        return sum(slot.padded_bytes for name, slot in self.slots if name == LAYER_TABLE)

    @property
    def layer_weights(self) -> Counter[WeightType]:
        """That one token meets."""
        weights: Counter[WeightType] = Counter()
        for name, slot in self.slots:
            if slot.dtype == "uint8" and name not in (*TABLES, "screen"):
                stored = math.prod(slot.shape[:-1]) * PANEL_ROWS * stored_columns(type_of(slot))
                weights[type_of(slot)] += round(stored * self.shares_read[name])
        return weights

    @property
    def precision(self) -> WeightType:
        """The type of most of the layers' weights."""
        return self.layer_weights.most_common(1)[0][0]

    def step_bytes(self, head: str) -> int:
        """What a step of one token reads: the layers, and the table of that name or else its screen."""
        unread = set(TABLES) if "screen" in self.storage else set(TABLES) - {head}
        read = ((name, slot) for name, slot in self.slots if name not in unread)
        return round(sum(slot.padded_bytes * self.shares_read.get(name, 1) for name, slot in read))

    def arrays(self, buffer: np.ndarray) -> Arrays:
        """Views of `size` bytes."""
        offsets = (offset for _, _, offset in self.placed_slots)

        def view(slot: Slot) -> np.ndarray:
            return np.ndarray(slot.shape, slot.dtype, buffer, next(offsets))

        arrays: Arrays = {}
        for name, each in self.storage.items():
            if isinstance(each, MixedStack):
                arrays[name] = each._replace(parts=tuple(tuple(map(view, part)) for part in each.parts))
            else:
                arrays[name] = view(each)
        return arrays


def packed_bytes(checkpoint: Checkpoint, precision: Precision | Literal["auto"]) -> int:
    """The memory that `load_weights` will take."""
    layout = plan_layout(checkpoint, precision)
    return layout.size - layout.sparse_bytes


def plan_layout(
    checkpoint: Checkpoint, precision: Precision | Literal["auto"], uniform: bool = False
) -> PackedLayout:
    """With `uniform`, even "auto" gives each stack one of the `PRECISIONS`."""
    if precision not in ("auto", *PRECISIONS):
        raise ModelError(f"There is no precision {precision!r}. Choose auto, bf16, q8, int8 or q4.")
    stacks = checkpoint.architecture.stacks
    stored = {
        name: _stored_types(checkpoint, stack) for name, stack in stacks.items() if stack.weight.is_matrix
    }
    in_layers = {type for name in stored if name not in TABLES for part in stored[name] for type in part}
    types: dict[str, StackTypes] = {}
    widened: Counter[str] = Counter()
    for name, own in stored.items():
        weight = stacks[name].weight
        common = _choose_precision(precision, weight, set(chain(*own)), name in TABLES, in_layers)
        kept = _kept_types(weight) if precision == "auto" and not uniform else {}
        types[name] = [[kept.get(type, common) for type in part] for part in own] or [[common]]
        widened.update(_widening(weight, own, types[name]))
    layout = _lay_out(stacks, types)
    if _is_worth_a_screen(layout, checkpoint.architecture.head) and not checkpoint.embedder:
        screen = Stack(Weight({"screen": (checkpoint.config.vocab_size, checkpoint.config.width)}))
        layout = _lay_out(stacks | {"screen": screen}, types | {"screen": [["q4"]]})
    return replace(layout, widened=widened)


def plan_tower_layout(tower: StoredTower, precision: Precision | Literal["auto"]) -> PackedLayout:
    """It is never q4: a tower's time goes into arithmetic, which fewer bits than eight do not shorten."""
    if precision == "auto":
        precision = "q8" if tower.is_quantised else "bf16"
    asked: Precision = "q8" if precision == "q4" else precision
    types: dict[str, StackTypes] = {
        name: [[_choose_precision(asked, weight, set(), False, set())]]
        for name, (weight, _) in tower.stacks.items()
        if weight.is_matrix
    }
    return _lay_out(tower.stacks, types)


def part_panels(weight: Weight, stack: np.ndarray | MixedStack, index: int) -> dict[str, np.ndarray]:
    """The panels that hold each part of one matrix of a stack."""
    if isinstance(stack, MixedStack):
        places = zip(weight.parts, stack.places[index], strict=True)
        return {role: stack.stacks[which][at] for role, (which, at) in places}
    if weight.interleaved:
        return {role: stack[index, turn :: len(weight.parts)] for turn, role in enumerate(weight.parts)}
    ends = np.cumsum([rows // PANEL_ROWS for rows, _ in weight.parts.values()])
    return dict(zip(weight.parts, np.split(stack[index], ends[:-1]), strict=True))


def _lay_out(stacks: Mapping[str, Stack], types: Mapping[str, StackTypes]) -> PackedLayout:
    """Where all of a stack has one type, it is enough to give that once.

    The order is part of the weights' plain digest, by which an unfinished lens fit knows its model.
    """
    matrices: dict[str, Slot | MixedStack] = {}
    vectors: dict[str, Slot | MixedStack] = {}
    for name, (weight, layers) in stacks.items():
        if not weight.is_matrix:
            vectors[name] = Slot((len(layers), *weight.shape), "float32")
        elif len(set(chain(*types[name]))) == 1:
            matrices[name] = _packed_slot(len(layers), weight.shape, types[name][0][0])
        else:
            matrices[name] = _mixed_slots(weight, types[name])
    shares_read = {name: stack.weight.share_read for name, stack in stacks.items()}
    ordinary = [name for name in matrices if not stacks[name].weight.is_sensitive]
    has_bf16 = any("bf16" in part for name in ordinary for part in types[name])
    experts = {name: stack.weight.experts for name, stack in stacks.items()}
    return PackedLayout(matrices | vectors, shares_read, experts, has_bf16)


def _packed_slot(count: int, shape: tuple[int, ...], type: WeightType) -> Slot:
    rows, columns = shape
    return Slot((count, *packed_shape(rows, columns, type)), "uint8")


def _mixed_slots(weight: Weight, types: StackTypes) -> MixedStack:
    parts = []
    places = np.zeros((len(types[0]), len(types), 2), np.int32)
    num_stacks = 0
    for part, (shape, by_layer) in enumerate(zip(weight.parts.values(), types, strict=True)):
        counts = Counter(by_layer)
        parts.append(tuple(_packed_slot(count, shape, type) for type, count in counts.items()))
        for layer, type in enumerate(by_layer):
            places[layer, part] = num_stacks + list(counts).index(type), by_layer[:layer].count(type)
        num_stacks += len(counts)
    return MixedStack(tuple(parts), places)


def _is_worth_a_screen(layout: PackedLayout, head: str) -> bool:
    slot = next(slot for name, slot in layout.slots if name == head)
    is_large = slot.padded_bytes > SCREENED_SHARE * layout.step_bytes(head)
    return type_of(slot) == "q8" or (type_of(slot) == "q6_k" and is_large)


def _stored_types(checkpoint: Checkpoint, stack: Stack) -> list[list[str]]:
    roles = stack.weight.parts if checkpoint.tensors else ()
    return [[checkpoint.tensors[role][layer].type for layer in stack.layers] for role in roles]


def _kept_types(weight: Weight) -> dict[str, WeightType]:
    fitting = {name: type for name, type in KEPT_TYPES.items() if weight.shape[1] % stored_columns(type) == 0}
    return {} if weight.is_sensitive else fitting


def _widening(weight: Weight, stored: list[list[str]], packed: StackTypes) -> Counter[str]:
    """Both are by part and then by layer."""
    extra: Counter[str] = Counter()
    for shape, sources, targets in zip(weight.parts.values(), stored, packed, strict=False):
        for source, target in zip(sources, targets, strict=True):
            if source not in FLOAT_TYPES and KEPT_TYPES.get(source) != target:
                columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[source]]
                for_each_weight = BLOCKS[target].size / PANEL_ROWS / stored_columns(target) - size / columns
                extra[source] += round(math.prod(shape) * for_each_weight)
    return +extra


def _choose_precision(
    asked: Precision | Literal["auto"], weight: Weight, types: set[str], is_table: bool, layer_types: set[str]
) -> Precision:
    """For what is not kept as it is stored, in a stack that is stored in these `types`."""
    if weight.is_sensitive:
        return "bf16"
    if asked == "q4" and (is_table or weight.needs_q8) and types != {"Q4_0"}:
        return "q8"  # rounding the output head to four bits costs more than rounding the layers
    if asked == "int8" and (is_table or weight.shape[1] % stored_columns("int8")):
        return "q8"  # a table is also read row by row, and screened
    if asked != "auto":
        return asked
    if types == {"Q4_0"}:
        return "q4"
    if not types or not types <= FLOAT_TYPES.keys():
        return "q8"
    return "q8" if is_table and types != {"BF16"} and not layer_types <= FLOAT_TYPES.keys() else "bf16"
