"""A vision tower whose headers have been read, and its tensors as the kernels need them, from any format."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.layers.architecture import Stack
from gemma_engine.layers.vision import TowerWeight
from gemma_engine.loading.formats.tensors import FLOAT_TYPES, RowReader, Tensor, computed_tensor
from gemma_engine.models import VISIONS
from gemma_engine.models.common import UnsupportedError
from gemma_engine.types import TowerConfig

_SPELLING = re.compile(r"(?P<name>[^\[:]*)(?:\[(?P<index>[\d,]+)\])?(?::(?P<order>.+))?")
_LARGEST = np.finfo(np.float32).max


class NoTowerError(ModelError):
    """Nothing is wrong with the model, but it cannot see. The message ends a sentence that says so."""


@dataclass(frozen=True, eq=False)
class StoredTower:
    source: str
    config: TowerConfig
    # By name and then layer, with their axes filled up. Empty for a random model.
    tensors: Mapping[str, Mapping[int, Tensor]] = field(default_factory=dict, repr=False)
    files: Mapping[Path, str] = field(default_factory=dict, repr=False)
    is_quantised: bool = True

    @cached_property
    def stacks(self) -> dict[str, Stack]:
        return VISIONS[self.config.kind].stacks(self.config)


def no_tower() -> StoredTower:
    raise NoTowerError("it has no vision tower")


class _Part(NamedTuple):
    """What one of `TowerNames`' spellings means."""

    tensor: Tensor
    place: tuple[int, ...]  # in a stack
    order: str

    def arranged(self, stored: np.ndarray) -> np.ndarray:
        if self.order == "chw":
            if stored.ndim == 4 and stored.shape[1] != 3 == stored.shape[3]:  # MLX keeps them last
                return stored
            rows = stored.shape[:1] if stored.ndim > 1 else ()
            return stored.reshape(*rows, 3, -1).swapaxes(-1, -2)
        return np.einsum(self.order.replace(">", "->"), stored) if self.order else stored

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether merging neighbouring axes gives that shape."""
        stored, depth = self.tensor.shape, len(self.place)
        if depth > len(stored) or any(map(int.__ge__, self.place, stored)):
            return False
        found = self.arranged(np.broadcast_to(False, stored[depth:])).shape
        return math.prod(found) == math.prod(shape) and shape[0] in (1, *accumulate(found, mul))

    def read(self, open_rows: Callable[[Tensor], RowReader]) -> np.ndarray:
        tensor, depth = self.tensor, len(self.place)
        if not 0 < depth < len(tensor.shape):
            return self.arranged(tensor.read().reshape(tensor.shape)[self.place])
        rows = math.prod(tensor.shape[depth:-1])
        first = int(np.ravel_multi_index(self.place, tensor.shape[:depth])) * rows
        stored = np.asarray(tensor.decode(open_rows(tensor)(slice(first, first + rows))), np.float32)
        return self.arranged(stored.reshape(tensor.shape[depth:]))


def select_tower(
    source: Path,
    config: TowerConfig,
    stored: Mapping[str, Tensor],
    format: Literal["hf", "gguf", "orbax"],
    files: Mapping[Path, str],
) -> StoredTower:
    """A tensor left over is a part that we would not run, so it is refused."""
    if config.width % BLOCK_COLUMNS:
        raise UnsupportedError(f"a tower of width {config.width} (not a multiple of {BLOCK_COLUMNS})")
    vision, unused, is_quantised = VISIONS[config.kind], set(stored), False
    open_rows = lru_cache(1)(lambda tensor: tensor.open())  # a stack of layers is restored once for them all
    tensors: dict[str, dict[int, Tensor]] = {}
    for name, weight in vision.weights(config).items():
        for layer in range(config.layers if weight.is_layered else 1):
            spellings = getattr(vision.tensor_names[name], format).replace("{}", str(layer))
            key, part = _find(source, stored, spellings, tuple(len(axis.places) for axis in weight.axes))
            offset = 0 if format == "gguf" else weight.offset
            tensors.setdefault(name, {})[layer] = _filled_up(part, weight, offset, open_rows)
            is_quantised |= part.tensor.type not in FLOAT_TYPES
            unused.discard(key)
    if unused:
        raise UnsupportedError(f"the tensor {stored[min(unused)].name}")
    return StoredTower(str(source), config, tensors, files, is_quantised)


def _find(
    source: Path, stored: Mapping[str, Tensor], spellings: str, shape: tuple[int, ...]
) -> tuple[str, _Part]:
    matches = list(filter(None, map(_SPELLING.fullmatch, spellings.split("|"))))
    present = [match for match in matches if match["name"] in stored]
    for match in present:
        index = tuple(map(int, match["index"].split(","))) if match["index"] else ()
        if (part := _Part(stored[match["name"]], index, match["order"] or "")).fits(shape):
            return match["name"], part
    if not present:
        raise ModelError(
            f"{source} lacks the tower's {matches[0]['name']}. Download or convert the model again."
        )
    tensor = stored[present[0]["name"]]
    raise ModelError(
        f"{source}: {tensor.name} has the shape {tensor.shape}, but the model asks for {shape}. "
        "Use a tower and a decoder from the same model."
    )


def _filled_up(
    part: _Part, weight: TowerWeight, offset: float, open_rows: Callable[[Tensor], RowReader]
) -> Tensor:
    shape, places = tuple(axis.size for axis in weight.axes), [axis.places for axis in weight.axes]

    def open_whole() -> RowReader:
        whole, stored = (
            np.zeros(shape, np.float32),
            part.read(open_rows).reshape([len(each) for each in places]),
        )
        is_bound = shape == (1,)  # of a clamp, which may be infinite
        whole[np.ix_(*places)] = stored.clip(-_LARGEST, _LARGEST) if is_bound else stored + offset
        return computed_tensor("", shape, np.atleast_2d(whole).__getitem__).open()

    return Tensor(part.tensor.name, shape, "F32", open_whole)
