"""`random:SIZE`: the true shapes of a Gemma 3 size with noise for weights, to test speed and capacity."""

import zlib

import numpy as np

from gemma_engine import variants
from gemma_engine.checkpoints.checkpoint import Checkpoint
from gemma_engine.checkpoints.layout import Layout
from gemma_engine.checkpoints.packing import BLOCK_COLUMNS, chunks, scales_of
from gemma_engine.errors import ModelError
from gemma_engine.spec import Precision
from gemma_engine.text import byte_tokenizer

RANDOM_PREFIX = "random:"

_VALUE_RMS: dict[Precision, float] = {"q8": 73.9, "q4": 4.64}  # of uniformly random bytes and nibbles
_MANTISSA_RMS = 1.53  # of a uniformly random number from 1 to 2


def open_random(source: str) -> Checkpoint:
    config = variants.GEMMA_SIZES.get(source.removeprefix(RANDOM_PREFIX).lower())
    if config is None:
        choices = ", ".join(RANDOM_PREFIX + size for size in variants.GEMMA_SIZES)
        raise ModelError(f"There is no model {source!r}. Choose one of {choices}.")
    return Checkpoint(source, config, variants.GEMMA_SAMPLING, variants.GEMMA_STOP_TOKENS, byte_tokenizer)


def fill_random(layout: Layout, arrays: dict[str, np.ndarray]) -> None:
    """Write all but the screen, from random bits. Every matrix roughly keeps the variance of its input."""
    for name, array in arrays.items():
        if name not in layout.precisions:
            array[...] = 1
        elif name != "screen":
            bits = np.random.SFC64(zlib.crc32(name.encode()))
            for _, panels in chunks(array.reshape(-1, *array.shape[2:])):
                words = panels.view(np.uint64)
                words[...] = bits.random_raw(words.shape)
                _tame(panels, layout.precisions[name])


def _tame(panels: np.ndarray, precision: Precision) -> None:
    """Overwrite the bits that decide a weight's magnitude."""
    rms = (panels.shape[1] * BLOCK_COLUMNS) ** -0.5
    if precision == "bf16":
        halves = panels.view(np.uint16)
        halves &= 0x807F
        halves |= (127 + round(np.log2(rms / _MANTISSA_RMS))) << 7
    else:
        # The values' mean is -0.5, so the scales keep their random signs to leave the weights' mean at 0.
        scales = scales_of(panels).view(np.uint16)
        scales &= 0x8000
        scales |= np.float16(rms / _VALUE_RMS[precision]).view(np.uint16)
