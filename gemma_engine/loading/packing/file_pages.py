"""Memory that a file stands behind, so that the system can take a page back and read it again."""

import ctypes
import mmap
import os
from functools import partial
from typing import BinaryIO

import numpy as np
import xxhash

from gemma_engine.loading.packing.threads import in_threads

_PART_BYTES = 1 << 24

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def map_new(file: BinaryIO, size: int, spare: int = 0) -> np.ndarray:
    """Claims the disk space now: running out of it behind a memory map would kill the process."""
    if not hasattr(os, "posix_fallocate"):
        raise OSError("this system cannot reserve disk space")
    os.posix_fallocate(file.fileno(), 0, size + spare)
    return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)


def release(mapped: np.ndarray) -> None:
    """A mapped file keeps its contents. Any other memory is wiped, to the ends of its pages."""
    _advise(mapped, mmap.MADV_DONTNEED)


def ask_for_huge_pages(memory: np.ndarray, wanted: bool = True) -> None:
    """A request, which not every system grants."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _advise(memory, mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE)


def expect_scattered_reads(mapped: np.ndarray) -> None:
    _advise(mapped, mmap.MADV_RANDOM)


def checksum(buffer: np.ndarray, sparse_bytes: int = 0) -> bytes:
    """The first `sparse_bytes` are of a mapped file, and are released as they are read."""

    def digest(part: slice) -> bytes:
        found = xxhash.xxh3_128()
        found.update(buffer[part].data)
        release(buffer[:sparse_bytes][part])
        return found.digest()

    return xxhash.xxh3_128_digest(b"".join(in_threads(partial(digest, part) for part in _parts(buffer))))


def copy_mapped(source: np.ndarray, target: np.ndarray) -> None:
    """Both are mapped files, and neither stays in this process's memory."""

    def copy(part: slice) -> None:
        target[part] = source[part]
        release(source[part])
        release(target[part])

    in_threads(partial(copy, part) for part in _parts(source))


def _parts(buffer: np.ndarray) -> list[slice]:
    return [slice(first, first + _PART_BYTES) for first in range(0, len(buffer), _PART_BYTES)]


def _advise(mapped: np.ndarray, advice: int) -> None:
    if mapped.size:
        lead = mapped.ctypes.data % mmap.PAGESIZE
        _madvise(mapped.ctypes.data - lead, lead + mapped.nbytes, advice)
