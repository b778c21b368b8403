"""Turn adapters into the arrays that the kernels add to their products."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from gemma_engine.kernels.layout import PANEL_ROWS, SLAB_RANK, Updates
from gemma_engine.layers import Weight
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.loading.packing.weights import check_unchanged, not_finite

_LARGEST_EXPONENT = 11  # where a half's largest weight is put, so that float16 holds small ones exactly too


class _Slab(NamedTuple):
    down: np.ndarray
    up: np.ndarray
    scale: float
    first_output: int  # in panels


class PackedAdapters(NamedTuple):
    updates: dict[str, Updates]  # by the name of the array that they add to
    digests: list[str]  # of each adapter, whichever others there are


def pack_adapters(adapters: Sequence[Checkpoint]) -> PackedAdapters:
    """Each is known by its place in the list, which starts with the base."""
    updates, digests = {}, [xxhash.xxh3_128() for _ in adapters]
    for name, (weight, layers) in adapters[0].architecture.stacks.items():
        slabs, numbers, starts = [], [], [0]
        for layer in layers:
            for number, adapter in enumerate(adapters):
                for slab in _slabs(adapter, weight, layer):
                    slabs.append(slab)
                    numbers.append(number)
                    place = repr((name, layer, slab.first_output, slab.scale))
                    digests[number].update(place.encode() + slab.down.tobytes() + slab.up.tobytes())
            starts.append(len(slabs))
        if slabs:
            downs, ups, scales, first_outputs = zip(*slabs, strict=True)
            panels = np.array([len(up) for up in ups])
            table = np.stack(
                [numbers, first_outputs, panels, panels.cumsum() - panels], axis=1, dtype=np.int32
            )
            updates[name] = Updates(
                np.stack(downs),
                np.concatenate(ups),
                table,
                np.array(scales, np.float32),
                np.array(starts, np.int32),
            )
    for adapter in adapters:
        if adapter.loras:
            check_unchanged(adapter)
    return PackedAdapters(updates, [digest.hexdigest() for digest in digests])


def update_bytes(adapter: Checkpoint) -> int:
    return sum(
        2 * (lora.rank + -lora.rank % SLAB_RANK) * (lora.down.shape[1] + lora.up.shape[0])
        for lora in adapter.loras.values()
    )


def _slabs(adapter: Checkpoint, weight: Weight, layer: int) -> Iterator[_Slab]:
    first_output = 0
    for role, (rows, *_) in weight.parts.items():
        if lora := adapter.loras.get((role, layer)):
            (down, down_unit), (up, up_unit) = _in_float16(lora.down), _in_float16(lora.up)
            spare = -lora.rank % SLAB_RANK
            downs = np.pad(down, ((0, spare), (0, 0))).reshape(-1, SLAB_RANK, down.shape[1])
            ups = np.pad(up, ((0, -rows % PANEL_ROWS), (0, spare))).reshape(
                -1, PANEL_ROWS, len(downs), SLAB_RANK
            )
            for own_down, own_up in zip(downs, ups.transpose(2, 0, 3, 1), strict=True):
                yield _Slab(own_down.T, own_up, lora.scale * down_unit * up_unit, first_output)
        first_output += rows // PANEL_ROWS


def _in_float16(half: Tensor) -> tuple[np.ndarray, float]:
    """Its values, and the power of two that they count."""
    if not np.isfinite(values := half.read()).all():
        raise not_finite(half)
    exponent = int(np.frexp(np.abs(values).max())[1]) - _LARGEST_EXPONENT
    return np.ldexp(values, -exponent).astype(np.float16), 2.0**exponent
