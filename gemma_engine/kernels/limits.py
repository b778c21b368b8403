"""The two limits of a machine, which benchmarks compare the kernels with."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemma_engine.kernels import best_rate, load_library, select_variant
from gemma_engine.kernels.pool import arrange_threads
from gemma_engine.types import Seat

_LEAST_BYTES = 1 << 30
_BYTES_PER_THREAD = 1 << 26  # more than any core's share of the caches


class Limits(NamedTuple):
    bandwidth: float  # bytes read from memory in a second
    arithmetic: float  # float32 multiply-adds in a second


def measure_limits(seats: Sequence[Seat]) -> Limits:
    """The kernels' threads are left in those seats."""
    variant = select_variant()
    library = load_library(variant)
    arrange_threads(variant, seats)
    memory = np.empty(max(_LEAST_BYTES, _BYTES_PER_THREAD * len(seats)), np.uint8)
    whole = ctypes.c_void_p(memory.ctypes.data), ctypes.c_int64(memory.nbytes)
    library.gemma_write_memory(*whole)

    def read_memory() -> int:
        library.gemma_read_memory(*whole)
        return memory.nbytes

    def multiply_add() -> int:
        return int(library.gemma_multiply_add(1000 * len(seats), ctypes.c_float(0.5)))

    return Limits(best_rate(read_memory), best_rate(multiply_add))
