"""Finds the compiled kernels that suit this CPU. Needs no JAX: `ops.native` hands them to it."""

import ctypes
import functools
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gemma_engine.errors import ModelError

logger = logging.getLogger(__name__)

VARIANTS = ("avx512", "avx2", "neon", "portable")  # fastest first
VARIANT_VARIABLE = "GEMMA_SERVE_KERNELS"


@functools.cache
def load_library(variant: str) -> ctypes.CDLL:
    name = f"libgemma_{variant}.so"
    # An editable install keeps the libraries in a second folder of this package.
    paths = [path for folder in __path__ if (path := Path(folder, name)).exists()]
    try:
        if not paths:
            raise OSError(f"{name} was not built")
        library = ctypes.CDLL(str(paths[0]))
    except OSError as error:
        raise ModelError(
            f"The native kernels cannot be loaded: {error}. Reinstall gemma-serve with a C++17 compiler, "
            "or pass `--ops reference` to serve without them, many times slower."
        ) from error
    library.gemma_probe.restype = ctypes.POINTER(ctypes.c_float)
    library.gemma_multiply_add.restype = ctypes.c_int64
    return library


def runnable_variants() -> list[str]:
    cpu_runs = load_library("portable").gemma_cpu_runs
    cpu_runs.restype = ctypes.c_bool
    return [variant for variant in VARIANTS if cpu_runs(variant.encode())]


def run_probe(variant: str) -> np.ndarray:
    """The results of the fixed workload in probe.cc."""
    count = ctypes.c_int64()
    results = load_library(variant).gemma_probe(ctypes.byref(count))
    return np.ctypeslib.as_array(results, (count.value,)).copy()


def agrees_with_portable(results: np.ndarray) -> bool:
    """Up to rounding: the portable kernels have no fused multiply-add."""
    expected = run_probe("portable")
    return results.shape == expected.shape and np.allclose(results, expected, rtol=1e-4, atol=1e-4)


def select_variant() -> str:
    """The fastest instruction set that this CPU has and computes correctly."""
    candidates = runnable_variants()
    if wanted := os.environ.get(VARIANT_VARIABLE):
        if wanted not in candidates:
            raise ModelError(f"{VARIANT_VARIABLE} is {wanted!r}, but this CPU runs {', '.join(candidates)}.")
        candidates = candidates[candidates.index(wanted) :]
    for variant in candidates[:-1]:
        if agrees_with_portable(run_probe(variant)):
            return variant
        logger.warning("The %s kernels disagree with the portable ones on this CPU: not using them.", variant)
    logger.warning("Using the portable kernels, which are several times slower than the vector ones.")
    return "portable"


def measure_limits(threads: int) -> tuple[float, float]:
    """This machine's bytes read from memory, and float32 multiply-adds, per second."""
    library = load_library(select_variant())
    library.gemma_set_threads(threads)
    memory = np.ones(2**28, np.float32)  # 1 GiB: larger than any cache

    def read_memory() -> int:
        library.gemma_read_memory(ctypes.c_void_p(memory.ctypes.data), ctypes.c_int64(memory.nbytes))
        return memory.nbytes

    def multiply_add() -> int:
        return int(library.gemma_multiply_add(1000 * threads, ctypes.c_float(0.5)))

    return _best_rate(read_memory), _best_rate(multiply_add)


def _best_rate(work: Callable[[], int]) -> float:
    rates = []
    for _ in range(7):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)
