"""Finds the compiled kernels that suit this CPU. Needs no JAX: `ops.native` hands them to it."""

import ctypes
import functools
import hashlib
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gemma_engine.errors import ModelError

logger = logging.getLogger(__name__)

# The likely fastest first.
VARIANTS = ("amx", "avx512bf16", "avx512", "avx512bw", "zen2", "avx2", "i8mm", "neon", "portable")
VARIANT_VARIABLE = "GEMMA_SERVE_KERNELS"
CLEARLY_FASTER = 1.25  # what a later variant must be, so that noise does not make equal machines choose apart


@functools.cache
def load_library(variant: str) -> ctypes.CDLL:
    try:
        if not (path := _library_path(variant)):
            raise OSError(f"the {variant} variant was not built")
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise ModelError(
            f"The native kernels cannot be loaded: {error}. Reinstall gemma-serve with a C++17 compiler, "
            "or pass `--ops reference` to serve without them, many times slower."
        ) from error
    library.gemma_self_test.restype = ctypes.POINTER(ctypes.c_float)
    library.gemma_multiply_add.restype = library.gemma_multiply_q8.restype = ctypes.c_int64
    if variant == "portable":
        library.gemma_cpu_has.restype = library.gemma_system_allows.restype = ctypes.c_bool
    return library


def _library_path(variant: str) -> Path | None:
    # An editable install keeps the libraries in a second folder of this package.
    return next(
        (path for folder in __path__ if (path := Path(folder, f"libgemma_{variant}.so")).exists()), None
    )


def runnable_variants() -> list[str]:
    return [variant for variant in _variants_of_cpu() if not _obstacle(variant)]


def _variants_of_cpu() -> list[str]:
    return [variant for variant in VARIANTS if load_library("portable").gemma_cpu_has(variant.encode())]


def _obstacle(variant: str) -> str | None:
    """Why a variant that this CPU has cannot be used."""
    if not _library_path(variant):
        return "the compiler or the assembler was too old to build them. Install again with newer ones"
    if not load_library("portable").gemma_system_allows(variant.encode()):
        return "Linux refuses their registers. It needs release 5.16, and a sandbox that allows arch_prctl"
    return None


@functools.cache
def run_self_test(variant: str, bf16_dots: bool) -> np.ndarray:
    """The results of the fixed workload in self_test.cc: either its bf16 dots, or all the rest."""
    count = ctypes.c_int64()
    results = load_library(variant).gemma_self_test(ctypes.c_bool(bf16_dots), ctypes.byref(count))
    return np.ctypeslib.as_array(results, (count.value,)).copy()


def agrees_with_portable(results: np.ndarray, bf16_dots: bool) -> bool:
    """Up to rounding: the portable kernels have no fused multiply-add."""
    expected = run_self_test("portable", bf16_dots)
    return results.shape == expected.shape and np.allclose(results, expected, rtol=1e-4, atol=1e-4)


def arithmetic(variant: str, bf16_dots: bool) -> str:
    """Equal for variants that give the same bits on a model, which takes bf16 dots or does not."""
    digest = hashlib.sha256(run_self_test(variant, False).tobytes())
    digest.update(run_self_test(variant, True).tobytes() if bf16_dots else b"")
    return digest.hexdigest()


def select_variant() -> str:
    """The fastest instruction set that this CPU has and computes correctly."""
    candidates = runnable_variants()
    if wanted := os.environ.get(VARIANT_VARIABLE):
        if wanted not in candidates:
            raise ModelError(f"{VARIANT_VARIABLE} is {wanted!r}, but this CPU runs {', '.join(candidates)}.")
        candidates = candidates[candidates.index(wanted) :]
    elif obstacle := _obstacle(fastest := _variants_of_cpu()[0]):
        logger.warning("This CPU could run the %s kernels, but %s.", fastest, obstacle)
    best = "portable"
    for variant in candidates[:-1]:
        if not _passes_self_test(variant):
            logger.warning("The %s kernels disagree with plainer ones on this CPU: not using them.", variant)
        elif best == "portable" or (not wanted and _is_clearly_faster(variant, best)):
            best = variant
    if best == "portable":
        logger.warning("Using the portable kernels, which are several times slower than the vector ones.")
    return best


def _passes_self_test(variant: str) -> bool:
    # A CPU whose bf16 dots were not those of the manual could not take over other CPUs' streams.
    if variant == "avx512bf16" and arithmetic(variant, True) != arithmetic("avx512", True):
        return False
    return all(agrees_with_portable(run_self_test(variant, dots), dots) for dots in (False, True))


@functools.cache
def _is_clearly_faster(variant: str, other: str) -> bool:
    """They take turns, so that a busy moment slows both."""
    works = [functools.partial(load_library(each).gemma_multiply_q8, 64) for each in (variant, other)]
    ours, theirs = map(max, *([best_rate(work) for work in works] for _ in range(3)))
    return ours > CLEARLY_FASTER * theirs


def best_rate(work: Callable[[], int]) -> float:
    rates = []
    for _ in range(7):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)
