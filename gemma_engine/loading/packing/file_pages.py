"""Memory that a file stands behind, so that the system can take a page back and read it again."""

import ctypes
import mmap
import os
from typing import BinaryIO

import numpy as np
import xxhash

_CHECKED_AT_ONCE = 1 << 24

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def map_new(file: BinaryIO, size: int, spare: int = 0) -> np.ndarray:
    """Claims the disk space now: running out of it behind a memory map would kill the process."""
    if not hasattr(os, "posix_fallocate"):
        raise OSError("this system cannot reserve disk space")
    os.posix_fallocate(file.fileno(), 0, size + spare)
    return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)


def release(mapped: np.ndarray) -> None:
    """Only for a view of a mapped file, which keeps the contents. Any other memory would be wiped."""
    _advise(mapped, mmap.MADV_DONTNEED)


def expect_scattered_reads(mapped: np.ndarray) -> None:
    _advise(mapped, mmap.MADV_RANDOM)


def checksum(buffer: np.ndarray, sparse_bytes: int = 0) -> bytes:
    """The first `sparse_bytes` are of a mapped file, and are released as they are read."""
    digest = xxhash.xxh3_128()
    for part in np.split(buffer[:sparse_bytes], range(_CHECKED_AT_ONCE, sparse_bytes, _CHECKED_AT_ONCE)):
        digest.update(part.data)
        release(part)
    digest.update(buffer[sparse_bytes:].data)
    return digest.digest()


def _advise(mapped: np.ndarray, advice: int) -> None:
    if mapped.size:
        lead = mapped.ctypes.data % mmap.PAGESIZE
        _madvise(mapped.ctypes.data - lead, lead + mapped.nbytes, advice)
