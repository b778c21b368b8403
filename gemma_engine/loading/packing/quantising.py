"""Floats to blocks of small integers with a scale: by GGUF's rules, unless they lie on a 4-bit grid already.

A model that was trained for four bits is published as bfloat16 too, each weight a step times an integer.
The usual rules take the step from the largest weight, which is right only if that is at the grid's end.
"""

import numpy as np

from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.loading.formats.tensors import Blocks
from gemma_engine.types.floats import bfloat16

_ALMOST_HALF = np.nextafter(np.float32(0.5), np.float32(0))  # adding 0.5 would carry 0.49999997 up to 1
_HALF_BF16_STEP = 0x8000  # in the bits of a float32


def quantise_q8(rows: np.ndarray) -> Blocks:
    """Q8_0: the largest magnitude becomes 127, and halves round away from zero."""
    weights = _in_blocks(rows)
    largest = np.abs(weights).max(axis=-1)
    scales = largest / 127
    scaled = weights * reciprocal(scales)[..., None]
    scaled += np.copysign(_ALMOST_HALF, scaled)
    blocks = Blocks(scaled.astype(np.int8), scales.astype(np.float16), "q8")
    if rows.dtype == bfloat16():  # a trained grid's tables and small matrices, which stay at q8
        _restore_grids(weights, largest, blocks)
    return blocks


def quantise_q4(rows: np.ndarray) -> Blocks:
    """Q4_0: the first weight of the largest magnitude becomes -8, and halves round up."""
    weights = _in_blocks(rows)
    peaks = _peaks(weights)
    scales = peaks / -8
    nibbles = (weights * reciprocal(scales) + 8.5).astype(np.int8)
    blocks = Blocks(np.minimum(nibbles, 15) - 8, scales[..., 0].astype(np.float16), "q4")
    _restore_grids(weights, np.abs(peaks[..., 0]), blocks)
    return blocks


def reciprocal(scales: np.ndarray) -> np.ndarray:
    usable = np.abs(scales) >= np.finfo(np.float32).tiny
    return np.divide(1, scales, out=np.zeros_like(scales), where=usable)


def _in_blocks(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows, np.float32).reshape(len(rows), -1, BLOCK_COLUMNS)


def _peaks(weights: np.ndarray) -> np.ndarray:
    return np.take_along_axis(weights, np.abs(weights).argmax(axis=-1, keepdims=True), axis=-1)


def _restore_grids(weights: np.ndarray, largest: np.ndarray, blocks: Blocks) -> None:
    """Give each block that lies on a grid its own integers and step. Its peak is 1 to 8 steps from zero."""
    # On a grid no weight but zero is below an eighth of the peak, which rules out nearly all other blocks.
    magnitudes = np.abs(weights)
    too_small = largest / 8.1
    is_off_grid = ((magnitudes < too_small[..., None]) & (magnitudes > 0)).any(axis=-1)
    places = np.argwhere(~is_off_grid & (too_small > 0))
    for level in range(8, 0, -1):
        if not len(places):
            return
        fits, values, steps = _fit_grid(weights[*places.T], level)
        blocks.values[*places[fits].T] = values
        blocks.scales[*places[fits].T] = steps
        places = places[~fits]


def _fit_grid(weights: np.ndarray, level: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which of these blocks fit with their peak at -level, and the integers and the step of those."""
    peaks = _peaks(weights)
    values = np.rint(weights * (-level / peaks))
    # Each weight was rounded to bfloat16 from within these bounds, and so bounds the step.
    bits = np.abs(weights).view(np.int32)
    counts = np.abs(values)
    below, above = (
        (bits + sign * _HALF_BF16_STEP).view(np.float32) / np.maximum(counts, 1) for sign in (-1, 1)
    )
    lowest = np.where(counts, below, 0).max(axis=-1)
    highest = np.where(counts, above, np.inf).min(axis=-1)
    keeps_zeros = ((counts == 0) == (weights == 0)).all(axis=-1)
    fits = (lowest <= highest) & keeps_zeros & (values.max(axis=-1) <= 7)

    weights = weights[fits]
    values = values[fits]
    middle = np.copysign((lowest + highest) / 2, -peaks[:, 0])[fits]
    steps = middle.astype(np.float16)
    # Several steps may round to the same weights. Trainers keep theirs in bfloat16, and an exact one is best.
    trained = middle.astype(bfloat16()).astype(np.float16)
    is_possible = (values * trained[:, None]).astype(bfloat16()) == weights
    steps = np.where(is_possible.all(axis=-1), trained, steps)
    direct = (peaks[fits, 0] / -level).astype(np.float16)
    steps = np.where((values * direct[:, None] == weights).all(axis=-1), direct, steps)
    return fits, values, steps
