"""The memory that this process can still take."""

import ctypes
import fcntl
import mmap
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from gemma_engine.system import cgroup

GIB = 2**30
SCARCE = 0.1  # of all memory. Ray begins to kill at half of this


def total_memory() -> int:
    installed = psutil.virtual_memory().total
    return min(installed, cgroup.memory_limit() or installed)


def has_memory_to_spare() -> bool:
    return available_memory() > SCARCE * total_memory()


def available_memory() -> int:
    """Less what this user's engines have reserved and not yet used."""
    free = psutil.virtual_memory().available
    left = cgroup.memory_left()
    reserved = sum(map(_reserved_in, _folder().glob("*.reserved")))
    return max(0, (free if left is None else min(free, left)) - reserved)


def release_free_memory() -> None:
    """glibc keeps what threads have freed, which after a load is as much as its largest buffers."""
    with suppress(AttributeError):  # other C libraries lack this
        ctypes.CDLL(None).malloc_trim(0)


def give_back(address: int, size: int) -> None:
    """The system's pages that lie wholly within it then take no memory, and read as zeros."""
    first = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED)


class Reservation:
    """Memory that a cache will take as it fills, made known to engines that plan theirs later.

    It is the size of an empty, locked file, so it ends with its process, however that dies.
    """

    def __init__(self, size: int) -> None:
        self._size = 0
        self._file = None
        with suppress(OSError):  # with nowhere to write, it is as unknown as any other program's plans
            _folder().mkdir(mode=0o700, exist_ok=True)
            self._file = tempfile.NamedTemporaryFile(suffix=".reserved", dir=_folder())  # noqa: SIM115
            fcntl.flock(self._file, fcntl.LOCK_EX)
        self.resize(size)

    def resize(self, size: int) -> None:
        if self._file and size != self._size:
            self._size = size
            with suppress(OSError):
                self._file.truncate(size)


def _folder() -> Path:
    return Path(tempfile.gettempdir(), f"gemma-serve-memory-{os.getuid()}")


def _reserved_in(path: Path) -> int:
    with suppress(OSError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return status.st_size if status.st_uid == os.getuid() else 0
        if status.st_size:  # else it may be one that is about to be locked
            path.unlink()
    return 0
