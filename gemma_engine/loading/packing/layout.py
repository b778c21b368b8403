"""Which arrays a packed model has, of which types, and where each lies in one buffer."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple, get_args

import gguf
import numpy as np

from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import BLOCKS, PANEL_ROWS, MixedStack, stored_columns, type_of
from gemma_engine.layers import Weight
from gemma_engine.layers.architecture import LAYER_TABLE, TABLES, Stack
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


class _Slot(NamedTuple):
    """One array in the buffer. A mixed stack has several."""

    name: str
    shape: tuple[int, ...]
    is_packed: bool = True  # else float32
    part: int | None = None  # of a mixed stack

    @property
    def padded_bytes(self) -> int:
        size = math.prod(self.shape) * (1 if self.is_packed else 4)
        return size + -size % ALIGNMENT


@dataclass(frozen=True)
class PackedLayout:
    slots: list[_Slot]
    places: dict[str, list[list[tuple[int, int]]]]  # of the mixed stacks
    shares_read: dict[str, float] = field(repr=False)  # of each stack, by one token
    # By GGUF's name for a quantised type that is not kept, the bytes that it takes beyond its own.
    widened: Counter[str] = field(default_factory=Counter, repr=False)

    @property
    def size(self) -> int:
        return sum(slot.padded_bytes for slot in self.slots)

    @property
    def sparse_bytes(self) -> int:
        """The start of the buffer: a table of which only the rows that are read take memory."""
        return sum(slot.padded_bytes for slot in self.slots if slot.name == LAYER_TABLE)

    @property
    def types(self) -> set[WeightType]:
        return {type_of(slot) for slot in self.slots if slot.is_packed}

    @property
    def layer_weights(self) -> Counter[WeightType]:
        """That one token meets."""
        weights: Counter[WeightType] = Counter()
        for slot in self.slots:
            if slot.is_packed and slot.name not in (*TABLES, "screen"):
                stored = math.prod(slot.shape[:-1]) * PANEL_ROWS * stored_columns(type_of(slot))
                weights[type_of(slot)] += round(stored * self.shares_read[slot.name])
        return weights

    @property
    def precision(self) -> WeightType:
        """The type of most of the layers' weights."""
        return self.layer_weights.most_common(1)[0][0]

    def step_bytes(self, head: str) -> int:
        """What a step of one token reads: the layers, and the table of that name or else its screen."""
        unread = set(TABLES) - ({head} if all(slot.name != "screen" for slot in self.slots) else set())
        return round(
            sum(
                slot.padded_bytes * self.shares_read.get(slot.name, 1)
                for slot in self.slots
                if slot.name not in unread
            )
        )

    def arrays(self, buffer: np.ndarray) -> Arrays:
        """Views of `size` bytes."""
        arrays: Arrays = {}
        mixed: dict[str, dict[int, list[np.ndarray]]] = {name: {} for name in self.places}
        offset = 0
        for slot in self.slots:
            arrays[slot.name] = np.ndarray(
                slot.shape, np.uint8 if slot.is_packed else np.float32, buffer, offset
            )
            if slot.part is not None:
                mixed[slot.name].setdefault(slot.part, []).append(arrays[slot.name])
            offset += slot.padded_bytes
        for name, parts in mixed.items():
            arrays[name] = MixedStack(
                tuple(map(tuple, parts.values())), np.array(self.places[name], np.int32)
            )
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
        raise ModelError(f"There is no precision {precision!r}. Choose auto, bf16, q8 or q4.")
    config, stacks = checkpoint.config, checkpoint.architecture.stacks
    matrices = {name: stack for name, stack in stacks.items() if stack.weight.is_matrix}
    stored = {name: _stored_types(checkpoint, stack) for name, stack in matrices.items()}
    in_layers = {type for name in stored if name not in TABLES for part in stored[name] for type in part}
    keeps = precision == "auto" and not uniform
    layout = PackedLayout([], {}, {name: stack.weight.share_read for name, stack in matrices.items()})
    for name, (weight, layers) in matrices.items():
        own_types = set(chain(*stored[name]))
        common = _choose_precision(precision, weight, own_types, name in TABLES, in_layers)
        kept = _kept_types(weight) if keeps else {}
        types = [[kept.get(type, common) for type in part] for part in stored[name]]
        layout.widened.update(_widening(weight, stored[name], types))
        found: set[WeightType] = set(chain(*types))
        first, *others = found or {common}
        if others:
            _add_mixed(layout, name, weight, types)
        else:
            layout.slots.append(
                _Slot(name, (len(layers), *packed_shape(weight.shape[0], weight.shape[1], first)))
            )
    head = next(slot for slot in layout.slots if slot.name == checkpoint.architecture.head)
    is_large = head.padded_bytes > SCREENED_SHARE * layout.step_bytes(head.name)
    if (type_of(head) == "q8" or (type_of(head) == "q6_k" and is_large)) and not checkpoint.embedder:
        layout.slots.append(_Slot("screen", (1, *packed_shape(config.vocab_size, config.width, "q4"))))
    for name, (weight, layers) in stacks.items():
        if not weight.is_matrix:
            layout.slots.append(_Slot(name, (len(layers), *weight.shape), is_packed=False))
    return layout


def plan_tower_layout(tower: StoredTower, precision: Precision | Literal["auto"]) -> PackedLayout:
    """It is never q4: a tower's time goes into arithmetic, which fewer bits than eight do not shorten."""
    is_wide = precision == "bf16" or (precision == "auto" and not tower.is_quantised)
    layout = PackedLayout([], {}, dict.fromkeys(tower.stacks, 1.0))
    for name, (weight, layers) in tower.stacks.items():
        type: Precision = "bf16" if is_wide or weight.is_sensitive else "q8"
        shape = packed_shape(weight.shape[0], weight.shape[1], type) if weight.is_matrix else weight.shape
        layout.slots.append(_Slot(name, (len(layers), *shape), weight.is_matrix))
    return layout


def part_panels(weight: Weight, stack: np.ndarray | MixedStack, index: int) -> dict[str, np.ndarray]:
    """The panels that hold each part of one matrix of a stack."""
    if isinstance(stack, MixedStack):
        places = zip(weight.parts, stack.places[index], strict=True)
        return {role: stack.stacks[which][at] for role, (which, at) in places}
    if weight.interleaved:
        return {role: stack[index, turn :: len(weight.parts)] for turn, role in enumerate(weight.parts)}
    ends = np.cumsum([rows // PANEL_ROWS for rows, _ in weight.parts.values()])
    return dict(zip(weight.parts, np.split(stack[index], ends[:-1]), strict=True))


def _add_mixed(layout: PackedLayout, name: str, weight: Weight, types: list[list[WeightType]]) -> None:
    """`types` is by part and then by layer."""
    own: list[tuple[int, WeightType]] = []
    for part, ((rows, columns), by_layer) in enumerate(zip(weight.parts.values(), types, strict=True)):
        for type, count in Counter(by_layer).items():
            own.append((part, type))
            layout.slots.append(_Slot(name, (count, *packed_shape(rows, columns, type)), part=part))
    layout.places[name] = [
        [(own.index((part, each[layer])), each[:layer].count(each[layer])) for part, each in enumerate(types)]
        for layer in range(len(types[0]))
    ]


def _stored_types(checkpoint: Checkpoint, stack: Stack) -> list[list[str]]:
    roles = stack.weight.parts if checkpoint.tensors else ()
    return [[checkpoint.tensors[role][layer].type for layer in stack.layers] for role in roles]


def _kept_types(weight: Weight) -> dict[str, WeightType]:
    fitting = {name: type for name, type in KEPT_TYPES.items() if weight.shape[1] % stored_columns(type) == 0}
    return {} if weight.is_sensitive else fitting


def _widening(weight: Weight, stored: list[list[str]], packed: list[list[WeightType]]) -> Counter[str]:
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
    if asked != "auto":
        return asked
    if types == {"Q4_0"}:
        return "q4"
    if not types or not types <= FLOAT_TYPES.keys():
        return "q8"
    return "q8" if is_table and types != {"BF16"} and not layer_types <= FLOAT_TYPES.keys() else "bf16"
