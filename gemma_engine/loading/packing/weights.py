"""Turn a checkpoint into the arrays that the decoder runs on."""

import contextlib
import logging
import math
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, cast

import numpy as np
import xxhash

from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import BLOCKS, PANEL_ROWS, type_of
from gemma_engine.layers.architecture import LAYER_TABLE
from gemma_engine.layers.weight import Stack
from gemma_engine.loading.formats.checkpoint import Checkpoint, stamps
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.loading.formats.tower import StoredTower
from gemma_engine.loading.packing.file_pages import (
    ask_for_huge_pages,
    checksum,
    expect_scattered_reads,
    map_new,
    release,
)
from gemma_engine.loading.packing.gguf_blocks import pack_blocks
from gemma_engine.loading.packing.layout import (
    Arrays,
    PackedLayout,
    part_panels,
    plan_layout,
    plan_tower_layout,
)
from gemma_engine.loading.packing.panels import chunks, is_finite, pack_rows, pack_screen
from gemma_engine.loading.packing.placement import FIRST_NODE, Placement, copy_to_nodes
from gemma_engine.loading.packing.random_weights import fill_random
from gemma_engine.loading.packing.threads import in_threads
from gemma_engine.loading.packing.weight_cache import Entry, Fill, load_cached
from gemma_engine.system.memory import release_free_memory
from gemma_engine.system.topology import usable_cores
from gemma_engine.types import PRECISIONS, Precision, WeightType

logger = logging.getLogger(__name__)

_STRETCH_BYTES = 1 << 23

Packer = Callable[[slice, np.ndarray], None]
OnProgress = Callable[[float], object]  # is given the share that has been packed


@dataclass(frozen=True, eq=False)
class Weights:
    """C-contiguous, 64-byte aligned, read-only arrays.

    There is one for each of `Architecture.stacks`. Vectors are float32 [layers, size], and gains include
    their offset. Matrices are stacks of what `panels` describes. `embedding` and an untied `head` are padded
    with zero rows; `screen` is a q4 copy of the output head.
    """

    arrays: Arrays = field(repr=False)
    precision: WeightType  # of most of the layers
    has_bf16: bool  # besides the sensitive matrices
    digest: str  # of the packed bytes
    buffer: np.ndarray = field(repr=False)

    def plain_digest(self) -> str:
        """Slow, but the same in every release, so that a file may name the weights by it."""
        return xxhash.xxh3_128_hexdigest(self.buffer.data)

    def release_rows(self) -> None:
        """Give back what was read of per-layer embeddings. The system may map a megabyte around each row."""
        if LAYER_TABLE in self.arrays:
            release(self.arrays[LAYER_TABLE])


def load_weights(
    checkpoint: Checkpoint,
    precision: Precision | Literal["auto"],
    placement: Placement = FIRST_NODE,
    *,
    uniform: bool = False,
) -> Weights:
    """Pack the weights, or map them from the cache, where each NUMA node has a copy of its own."""
    return _load(checkpoint, plan_layout(checkpoint, precision, uniform), placement)


def load_tower(
    tower: StoredTower, precision: Precision | Literal["auto"], placement: Placement = FIRST_NODE
) -> Weights:
    return _load(tower, plan_tower_layout(tower, precision), placement)


def pack_ahead(
    stored: Checkpoint | StoredTower, precision: Precision | Literal["auto"], on_progress: OnProgress
) -> bool:
    """Into the cache, unless it is there already. False if the cache cannot hold it."""
    if isinstance(stored, StoredTower):
        layout = plan_tower_layout(stored, precision)
    else:
        layout = plan_layout(stored, precision)
    return _from_cache(stored, layout, FIRST_NODE, partial(_fill, stored, layout, on_progress)) is not None


def _from_cache(
    stored: Checkpoint | StoredTower, layout: PackedLayout, placement: Placement, fill: Fill
) -> Entry | None:
    return load_cached(stored.source, placement.nodes[0], f"{stored.files} {stored.config}", layout, fill)


def _load(stored: Checkpoint | StoredTower, layout: PackedLayout, placement: Placement) -> Weights:
    fill = partial(_fill, stored, layout, lambda share: None)
    if stored.tensors and (cached := _from_cache(stored, layout, placement, fill)):
        buffer, digest = cached
    else:
        buffer = (_allocate_in_file if layout.sparse_bytes else _allocate)(layout.size)
        fill(buffer)
        buffer.flags.writeable = False
        digest = checksum(buffer, layout.sparse_bytes)
    expect_scattered_reads(buffer[: layout.sparse_bytes])
    arrays = layout.arrays(buffer)
    if len(placement.nodes) > 1:
        sparse = {name: arrays[name] for name in arrays.keys() & {LAYER_TABLE}}
        source, buffer = buffer, _allocate(layout.size)
        copy_to_nodes(layout, source, buffer, placement)
        buffer.flags.writeable = False
        arrays = layout.arrays(buffer) | sparse
    return Weights(arrays, layout.precision, layout.has_bf16, digest.hex(), buffer)


def _allocate(size: int) -> np.ndarray:
    """Zeroed, page-aligned memory that becomes resident only as it is written."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise ModelError(
            f"No memory for {size / 2**30:.1f} GiB of weights. Choose a smaller model or --precision."
        ) from error
    buffer = np.frombuffer(memory, np.uint8)
    ask_for_huge_pages(buffer)
    return buffer


def _allocate_in_file(size: int) -> np.ndarray:
    try:
        with tempfile.TemporaryFile() as file:
            return map_new(file, size)
    except OSError as error:
        raise ModelError(
            f"Cannot keep {size / 2**30:.1f} GiB of weights in {tempfile.gettempdir()}: "
            f"{error.strerror or error}. This model's embeddings stay on disk: set TMPDIR to a larger folder."
        ) from error


def _fill(
    stored: Checkpoint | StoredTower, layout: PackedLayout, on_progress: OnProgress, buffer: np.ndarray
) -> None:
    logger.info("Packing %s at %s (%.2f GiB)", stored.source, layout.precision, layout.size / 2**30)
    arrays = layout.arrays(buffer)
    stacks = stored.stacks if isinstance(stored, StoredTower) else stored.architecture.stacks
    _fill_stacks(stacks, stored.tensors, stored.gain_offset, arrays, on_progress)
    if isinstance(stored, Checkpoint) and "screen" in arrays:
        _fill_screen(stored, arrays[stored.architecture.head][0], arrays["screen"][0])
    check_unchanged(stored)
    release_free_memory()


def _fill_stacks(
    stacks: Mapping[str, Stack],
    tensors: Mapping[str, Mapping[int, Tensor]],
    gain_offset: float,
    arrays: Arrays,
    on_progress: OnProgress,
) -> None:
    if not tensors:
        return fill_random(stacks, arrays)
    threads = usable_cores()  # which takes milliseconds to count
    sizes = {name: sum(map(math.prod, weight.parts.values())) for name, (weight, _) in stacks.items()}
    total = sum(sizes[name] * len(layers) for name, (_, layers) in stacks.items())

    def calls() -> Iterator[Callable[[], None]]:
        done = 0
        # The tables come first: a format that must hold one whole does so while the rest takes no memory yet.
        for name, (weight, layers) in stacks.items():
            for index, layer in enumerate(layers):
                on_progress(done / total)
                done += sizes[name]
                parts = {role: tensors[role][layer] for role in weight.parts}
                if not weight.is_matrix:
                    offset = gain_offset if weight.is_gain else 0
                    yield partial(_fill_vector, parts.values(), offset, arrays[name][index])
                    continue
                for role, matrix in part_panels(weight, arrays[name], index).items():
                    pack = _packer(parts[role], weight.parts[role][0], role == LAYER_TABLE)
                    yield from _in_stretches(pack, matrix, threads)

    in_threads(calls())


def _in_stretches(pack: Packer, matrix: np.ndarray, threads: int) -> Iterator[Callable[[], None]]:
    """Each call packs neighbouring chunks, since threads in one huge page all wait for its fault."""

    def pack_stretch(stretch: list[tuple[slice, np.ndarray]]) -> None:
        for rows, panels in stretch:
            pack(rows, panels)

    all_chunks = list(chunks(matrix, threads))
    each = max(1, _STRETCH_BYTES // all_chunks[0][1].nbytes)
    return (
        partial(pack_stretch, all_chunks[first : first + each]) for first in range(0, len(all_chunks), each)
    )


def _fill_vector(parts: Iterable[Tensor], offset: float, out: np.ndarray) -> None:
    out[...] = np.concatenate([_finite_vector(tensor) for tensor in parts]).reshape(out.shape) + offset


def _fill_screen(checkpoint: Checkpoint, head: np.ndarray, screen: np.ndarray) -> None:
    """It is made from q8 panels, which for any other head are packed for the purpose."""
    name = checkpoint.architecture.head
    size = checkpoint.config.vocab_size
    pack = None if type_of(head) == "q8" else _packer(checkpoint.tensors[name][0], size)

    def fill(rows: slice, panels: np.ndarray) -> None:
        q8 = head[rows.start // PANEL_ROWS : rows.stop // PANEL_ROWS]
        if pack:
            pack(rows, q8 := np.empty((*panels.shape[:2], BLOCKS["q8"].size), np.uint8))
        pack_screen(q8, panels)

    in_threads(_in_stretches(fill, screen, usable_cores()))


def _finite_vector(tensor: Tensor) -> np.ndarray:
    if not np.isfinite(vector := tensor.read().ravel()).all():
        raise not_finite(tensor)
    return vector


def _packer(tensor: Tensor, row_count: int, releases: bool = False) -> Packer:
    """A function that packs some of the tensor's rows into the panels that it is given."""
    read = tensor.open()

    def pack(rows: slice, panels: np.ndarray) -> None:
        stored = read(slice(rows.start, min(rows.stop, row_count)))
        type = type_of(panels)
        if rows.stop > row_count:  # zero bytes are zero weights in every type
            stored = np.pad(stored, ((0, rows.stop - row_count), (0, 0)))
        if type in PRECISIONS:
            pack_rows(tensor.decode(stored), cast(Precision, type), panels)
        else:
            pack_blocks(stored, panels)
        if not is_finite(panels):
            raise not_finite(tensor)
        if releases:
            release(panels)

    return pack


def check_unchanged(checkpoint: Checkpoint | StoredTower) -> None:
    with contextlib.suppress(OSError):
        if stamps(checkpoint.files) == checkpoint.files:
            return
    raise ModelError(f"{checkpoint.source} changed while it was being read. Start again once it is complete.")


def not_finite(tensor: Tensor) -> ModelError:
    return ModelError(
        f"{tensor.name} holds weights that are NaN or out of range. Download or convert the model again."
    )
