"""Noise in the place of weights, written straight into the packed arrays."""

import zlib
from collections.abc import Mapping
from functools import partial

import numpy as np

from gemma_engine.kernels.layout import INT8_COLUMNS, stored_columns, type_of
from gemma_engine.layers.architecture import LAYER_TABLE
from gemma_engine.layers.weight import Stack, Weight
from gemma_engine.loading.packing.file_pages import release
from gemma_engine.loading.packing.panels import chunks, scales_of
from gemma_engine.loading.packing.threads import in_threads
from gemma_engine.types import WeightType

_VALUE_RMS: dict[WeightType, float] = {"q8": 73.9, "int8": 18.5, "q4": 4.64}  # of uniformly random values
_MANTISSA_RMS = 1.53  # of a uniformly random number from 1 to 2


def fill_random(stacks: Mapping[str, Stack], arrays: dict[str, np.ndarray]) -> None:
    """Write all but the screen, from random bits. Every matrix roughly keeps the variance of its input."""
    in_threads(partial(_fill_stack, name, stack.weight, arrays[name]) for name, stack in stacks.items())


def _fill_stack(name: str, weight: Weight, array: np.ndarray) -> None:
    if not weight.is_matrix:
        array[...] = weight.typical
        return
    bits = np.random.SFC64(zlib.crc32(name.encode()))
    for _, panels in chunks(array.reshape(-1, *array.shape[2:])):
        words = panels.view(np.uint64)
        words[...] = bits.random_raw(words.shape)
        _set_magnitudes(panels, type_of(array))
        if name == LAYER_TABLE:
            release(panels)


def _set_magnitudes(panels: np.ndarray, precision: WeightType) -> None:
    """Overwrite the bits that decide a weight's magnitude."""
    rms = (panels.shape[1] * stored_columns(precision)) ** -0.5
    if precision == "bf16":
        halves = panels.view(np.uint16)
        halves &= 0x807F
        halves |= (127 + round(np.log2(rms / _MANTISSA_RMS))) << 7
    elif precision == "int8":
        panels &= 0x3F  # within 32 of zero, so that no run is too long
        panels += 128 - 32
        scales = scales_of(panels)
        signs = np.where(panels[..., : scales.shape[-1]] & 1, -1, 1)
        scales[...] = signs * rms / _VALUE_RMS[precision] / INT8_COLUMNS**0.5
    else:
        # The values' mean is -0.5, so the scales keep their random signs to leave the weights' mean at 0.
        scales = scales_of(panels).view(np.uint16)
        scales &= 0x8000
        scales |= np.float16(rms / _VALUE_RMS[precision]).view(np.uint16)
