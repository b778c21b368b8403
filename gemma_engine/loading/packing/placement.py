"""Weights for a replica that spans NUMA nodes. Each node holds the panels that its threads multiply."""

import ctypes
import mmap
from typing import NamedTuple

import numpy as np

from gemma_engine.kernels import load_library
from gemma_engine.loading.packing.file_pages import ask_for_huge_pages, release
from gemma_engine.loading.packing.layout import PackedLayout

HUGE_PAGE_SHARE = 16 << 20  # with less of a matrix on each node, too many 2 MiB pages would lie across two


class Placement(NamedTuple):
    """Where the threads are that will read some weights."""

    nodes: tuple[int, ...] = (0,)
    variant: str = "portable"  # of the kernels, whose threads have been arranged on those nodes


FIRST_NODE = Placement()


def copy_to_nodes(layout: PackedLayout, source: np.ndarray, target: np.ndarray, placement: Placement) -> None:
    """All but the sparse bytes, into memory that has never been written. The source is used up as it goes."""
    library = load_library(placement.variant)
    library.gemma_keep_in_place(ctypes.c_void_p(target.ctypes.data), ctypes.c_int64(target.nbytes))
    freed = -(-layout.sparse_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    for name, slot, offset in layout.placed_slots:
        if offset < layout.sparse_bytes:
            continue
        if slot.dtype != "uint8":
            target[offset : offset + slot.padded_bytes] = source[offset : offset + slot.padded_bytes]
            continue
        layers, all_panels, blocks, block_bytes = slot.shape
        experts = layout.experts[name]
        panel_bytes = blocks * block_bytes
        layer_bytes = all_panels * panel_bytes
        share = layer_bytes // experts // len(placement.nodes)
        ask_for_huge_pages(target[offset : offset + slot.padded_bytes], share >= HUGE_PAGE_SHARE)
        for first in range(offset, offset + layers * layer_bytes, layer_bytes):
            places = (ctypes.c_void_p(buffer[first:].ctypes.data) for buffer in (source, target))
            library.gemma_copy_to_nodes(*places, experts, all_panels // experts, ctypes.c_int64(panel_bytes))
            copied = (first + layer_bytes) // mmap.PAGESIZE * mmap.PAGESIZE
            release(source[freed:copied])
            freed = max(freed, copied)
