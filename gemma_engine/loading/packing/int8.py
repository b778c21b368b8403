"""Floats to the int8 precision, which kernels/int8.h explains.

There is no matrix product here: its order of sums would follow the CPU, and so would the packed bytes.
"""

import numpy as np

from gemma_engine.kernels.layout import BLOCK_COLUMNS, INT8_COLUMNS, INT8_LONGEST_WEIGHT_RUN, INT8_SIGNS
from gemma_engine.loading.packing.quantising import reciprocal

# The kernels turn activations without dividing, so the weights make up for both.
_FACTORS = np.array(INT8_SIGNS, np.float32)[:, None] / np.float32(INT8_COLUMNS)


def quantise_int8(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values plus 128, uint8 [rows, in], and their scales, float32 [rows, in / 128]."""
    # Columns first, so that every step works on whole vectors.
    columns = np.multiply(rows.reshape(-1, INT8_COLUMNS).T, _FACTORS, dtype=np.float32, order="C")
    turned = _hadamard(columns)
    squares = np.square(turned).reshape(INT8_COLUMNS // BLOCK_COLUMNS, BLOCK_COLUMNS // 4, 2, 2, -1)
    longest_runs = np.sqrt(squares.sum(axis=(1, 3)).max(axis=(0, 1)))
    scales = np.maximum(np.abs(turned).max(axis=0) / 127, longest_runs / INT8_LONGEST_WEIGHT_RUN)
    values = (np.rint(turned * reciprocal(scales)) + 128).astype(np.uint8)
    return np.ascontiguousarray(values.T).reshape(rows.shape), scales.reshape(len(rows), -1)


def _hadamard(columns: np.ndarray) -> np.ndarray:
    spare = np.empty_like(columns)
    half = INT8_COLUMNS // 2
    for _ in range(half.bit_length()):
        np.add(columns[0::2], columns[1::2], out=spare[:half])
        np.subtract(columns[0::2], columns[1::2], out=spare[half:])
        columns, spare = spare, columns
    return columns
