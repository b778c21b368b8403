"""Turn adapters into the arrays that the kernels add to their products."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from gemma_engine.kernels.layout import LORA_RANK, PANEL_ROWS, PackedLoras
from gemma_engine.layers import Weight
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.loading.packing.weights import check_unchanged, not_finite

_LARGEST_EXPONENT = 11  # where a half's largest weight is put, so that float16 holds small ones exactly too


class _Term(NamedTuple):
    down: np.ndarray
    up: np.ndarray
    scale: float
    first_output: int  # in panels


class PackedAdapters(NamedTuple):
    by_array: dict[str, PackedLoras]  # by the name of the array that they add to
    digests: list[str]  # of each adapter, whichever others there are


def pack_adapters(adapters: Sequence[Checkpoint]) -> PackedAdapters:
    """Each is known by its place in the list, which starts with the base."""
    by_array = {}
    digests = [xxhash.xxh3_128() for _ in adapters]
    for name, (weight, layers) in adapters[0].architecture.stacks.items():
        terms = []
        numbers = []
        starts = [0]
        for layer in layers:
            for number, adapter in enumerate(adapters):
                for term in _terms(adapter, weight, layer):
                    terms.append(term)
                    numbers.append(number)
                    place = repr((name, layer, term.first_output, term.scale))
                    digests[number].update(place.encode() + term.down.tobytes() + term.up.tobytes())
            starts.append(len(terms))
        if terms:
            by_array[name] = _joined(terms, numbers, starts)
    for adapter in adapters:
        if adapter.loras:
            check_unchanged(adapter)
    return PackedAdapters(by_array, [digest.hexdigest() for digest in digests])


def _joined(terms: list[_Term], adapters: list[int], starts: list[int]) -> PackedLoras:
    num_panels = np.array([len(term.up) for term in terms])
    first_outputs = [term.first_output for term in terms]
    first_ups = num_panels.cumsum() - num_panels
    return PackedLoras(
        down=np.stack([term.down for term in terms]),
        up=np.concatenate([term.up for term in terms]),
        terms=np.stack([adapters, first_outputs, num_panels, first_ups], axis=1, dtype=np.int32),
        scales=np.array([term.scale for term in terms], np.float32),
        starts=np.array(starts, np.int32),
    )


def lora_bytes(adapter: Checkpoint) -> int:
    return sum(
        2 * (lora.rank + -lora.rank % LORA_RANK) * (lora.down.shape[1] + lora.up.shape[0])
        for lora in adapter.loras.values()
    )


def _terms(adapter: Checkpoint, weight: Weight, layer: int) -> Iterator[_Term]:
    first_output = 0
    for role, (rows, *_) in weight.parts.items():
        if lora := adapter.loras.get((role, layer)):
            down, down_unit = _in_float16(lora.down)
            up, up_unit = _in_float16(lora.up)
            spare = -lora.rank % LORA_RANK
            downs = np.pad(down, ((0, spare), (0, 0))).reshape(-1, LORA_RANK, down.shape[1])
            ups = np.pad(up, ((0, -rows % PANEL_ROWS), (0, spare))).reshape(
                -1, PANEL_ROWS, len(downs), LORA_RANK
            )
            for own_down, own_up in zip(downs, ups.transpose(2, 0, 3, 1), strict=True):
                yield _Term(own_down.T, own_up, lora.scale * down_unit * up_unit, first_output)
        first_output += rows // PANEL_ROWS


def _in_float16(half: Tensor) -> tuple[np.ndarray, float]:
    """Its values, and the power of two that they count."""
    if not np.isfinite(values := half.read()).all():
        raise not_finite(half)
    exponent = int(np.frexp(np.abs(values).max())[1]) - _LARGEST_EXPONENT
    return np.ldexp(values, -exponent).astype(np.float16), 2.0**exponent
