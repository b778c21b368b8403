"""Turn adapters into the arrays that the kernels add to their products."""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from gemma_engine.kernels.layout import LORA_RANK, PANEL_ROWS, PackedLoras
from gemma_engine.layers import Architecture, Weight
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.loading.packing.weights import check_unchanged, not_finite

_LARGEST_EXPONENT = 11  # where a half's largest weight is put, so that float16 holds small ones exactly too


class _Term(NamedTuple):
    down: np.ndarray
    up: np.ndarray
    scale: float
    first_output: int  # in panels


class PackedAdapter(NamedTuple):
    terms: dict[tuple[str, int], list[_Term]]  # by the name of the array that they add to, and its layer
    digest: str


def pack_adapter(adapter: Checkpoint) -> PackedAdapter:
    terms: dict[tuple[str, int], list[_Term]] = {}
    digest = xxhash.xxh3_128()
    for name, (weight, layers) in adapter.architecture.stacks.items():
        for index, layer in enumerate(layers):
            for term in _terms(adapter, weight, layer):
                terms.setdefault((name, index), []).append(term)
                place = repr((name, layer, term.first_output, term.scale))
                digest.update(place.encode() + term.down.tobytes() + term.up.tobytes())
    if adapter.loras:
        check_unchanged(adapter)
    return PackedAdapter(terms, digest.hexdigest())


def join_adapters(
    architecture: Architecture,
    adapters: Mapping[int, PackedAdapter],
    earlier: Mapping[str, PackedLoras] = {},
    kept: Container[int] = (),
) -> dict[str, PackedLoras]:
    """Of these adapters, by their numbers, and of those in an `earlier` result that are `kept`.

    The files of the kept ones may since have been changed or removed.
    """
    by_array = {}
    for name, (_, layers) in architecture.stacks.items():
        numbered: list[tuple[int, _Term]] = []
        starts = [0]
        for index in range(len(layers)):
            if name in earlier:
                numbered += [each for each in _terms_in(earlier[name], index) if each[0] in kept]
            for number, adapter in adapters.items():
                numbered += [(number, term) for term in adapter.terms.get((name, index), ())]
            starts.append(len(numbered))
        if numbered:
            by_array[name] = _joined([term for _, term in numbered], [n for n, _ in numbered], starts)
    return by_array


def _terms_in(loras: PackedLoras, index: int) -> Iterator[tuple[int, _Term]]:
    """Of one layer, each with its adapter's number."""
    down, up, terms, scales, starts = map(np.asarray, loras)
    for at in range(starts[index], starts[index + 1]):
        number, first_output, num_panels, first_up = terms[at].tolist()
        yield number, _Term(down[at], up[first_up : first_up + num_panels], scales[at], first_output)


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
