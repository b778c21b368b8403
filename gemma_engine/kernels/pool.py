"""The kernels' threads, which all the engines of a process share. No result depends on them."""

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gemma_engine.kernels import load_library
from gemma_engine.types import Seat


class Job(NamedTuple):
    """Tasks that threads share, and that must all end before the next job starts."""

    start: float  # by `time.monotonic`
    tasks: float
    seconds: float  # of all of them
    longest_task: float


class Profile(NamedTuple):
    """Some work as one thread does it, though cut up for `threads`."""

    threads: int
    seconds: float
    jobs: list[Job]

    @property
    def serial_seconds(self) -> float:
        """What no other thread could have shared: Python, XLA, and the kernels' own."""
        return self.seconds - sum(job.seconds for job in self.jobs if job.tasks > 1)


def arrange_threads(variant: str, seats: Sequence[Seat]) -> None:
    """The seats of a node must be neighbours."""
    table = np.full((len(seats), 1 + max(len(seat.cpus) for seat in seats)), -1, np.int32)
    for row, seat in zip(table, seats, strict=True):
        row[: 1 + len(seat.cpus)] = seat.node, *seat.cpus
    load_library(variant).gemma_arrange_threads(ctypes.c_void_p(table.ctypes.data), *table.shape)


def take_profile(variant: str, threads: int, work: Callable[[], object]) -> Profile:
    """Nothing else in the process may use the kernels meanwhile."""
    library = load_library(variant)
    library.gemma_end_profile.restype = ctypes.POINTER(ctypes.c_double)
    count = ctypes.c_int64()
    library.gemma_start_profile(threads)
    try:
        start = time.monotonic()
        work()
        seconds = time.monotonic() - start
    finally:
        table = library.gemma_end_profile(ctypes.byref(count))
    width = len(Job._fields)
    return Profile(
        threads, seconds, [Job(*table[at * width : (at + 1) * width]) for at in range(count.value)]
    )
