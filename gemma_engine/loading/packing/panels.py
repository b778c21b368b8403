"""The layout in which the kernels read a matrix.

An (out, in) matrix becomes uint8 [out / 16, in / 32, B]: panels of 16 rows, cut into blocks of 32 columns.
With r the row in the panel and k the column in the block, the B bytes are

    bf16  bfloat16 [k / 2][r][k % 2]
    q8    int8 [k / 4][r][k % 4], then float16 scales [r]    weight = value * scale
    q4    uint8 [k / 8][r][k % 4], then float16 scales [r]   weight = (nibble - 8) * scale,
          with the low nibble for k % 8 < 4 and the high one for the rest

int8 has blocks of 128 columns: uint8 [k / 4][r][k % 4], then float32 scales [r].

So each row of a panel is one 32-bit lane of a vector, and packing is a transposition of 32-bit words.
GGUF's other types are transposed in the same way, by `gguf_blocks`.
"""

from collections.abc import Iterator

import numpy as np

from gemma_engine.kernels.layout import (
    BLOCK_COLUMNS,
    BLOCKS,
    INT8_COLUMNS,
    PANEL_ROWS,
    stored_columns,
    type_of,
)
from gemma_engine.loading.formats.tensors import Blocks
from gemma_engine.loading.packing.int8 import quantise_int8
from gemma_engine.loading.packing.quantising import quantise_q4, quantise_q8, reciprocal
from gemma_engine.types import Precision, WeightType
from gemma_engine.types.floats import bfloat16

SCALE_BYTES = 2 * PANEL_ROWS

# Each chunk holds the interpreter for about 50 us. So chunks grow with the threads, or those would queue.
_CHUNK_WEIGHTS = 1 << 20
_THREADS_PER_SIZE = 4
_LARGEST_CHUNK = 4  # times that size
_SCREEN_LEVELS = (7.0, 7.5, 8.0, 8.6)  # where a block's largest weight may land, in steps of its scale


def packed_shape(rows: int, columns: int, type: WeightType) -> tuple[int, int, int]:
    return -(-rows // PANEL_ROWS), columns // stored_columns(type), BLOCKS[type].size


def chunks(panels: np.ndarray, threads: int = 1) -> Iterator[tuple[slice, np.ndarray]]:
    """Cut a packed matrix into small runs of panels, each with the rows that it holds."""
    weights = _CHUNK_WEIGHTS * min(max(1, threads // _THREADS_PER_SIZE), _LARGEST_CHUNK)
    step = max(1, weights // (panels.shape[1] * PANEL_ROWS * stored_columns(type_of(panels))))
    for first in range(0, len(panels), step):
        run = panels[first : first + step]
        yield slice(first * PANEL_ROWS, (first + len(run)) * PANEL_ROWS), run


def pack_matrix(matrix: np.ndarray, precision: Precision) -> np.ndarray:
    """Pack a float matrix [out, in]."""
    rows, columns = matrix.shape
    if rows % PANEL_ROWS or columns % stored_columns(precision):
        raise ValueError(f"a {rows} x {columns} matrix is not made of whole blocks")
    packed = np.empty(packed_shape(rows, columns, precision), np.uint8)
    for span, panels in chunks(packed):
        pack_rows(matrix[span], precision, panels)
    return packed


def unpack_bf16(panels: np.ndarray) -> np.ndarray:
    """The float32 matrix [out, in] that bf16 panels hold."""
    words = panels.view(np.uint32).reshape(len(panels), -1, PANEL_ROWS).swapaxes(1, 2)
    return (
        np.ascontiguousarray(words).view(bfloat16()).reshape(len(panels) * PANEL_ROWS, -1).astype(np.float32)
    )


def pack_rows(rows: np.ndarray | Blocks, precision: Precision, panels: np.ndarray) -> None:
    """Write rows into `panels`. Quantised values that fit the precision are copied as they are."""
    if isinstance(rows, Blocks) and precision not in (rows.precision, "q8"):
        rows = rows.dequantise()
    if not isinstance(rows, Blocks):
        if precision == "bf16":
            interleave(np.ascontiguousarray(rows, bfloat16()), panels)
            return
        if precision == "int8":
            _pack_int8(rows, panels)
            return
        with np.errstate(all="ignore"):  # weights out of range show as scales that are not finite
            rows = quantise_q8(rows) if precision == "q8" else quantise_q4(rows)
    values = rows.values
    if precision == "q4":
        words = np.add(values, 8, order="C").view(np.uint32)
        values = words[..., 0::2] | words[..., 1::2] << 4
    interleave(np.ascontiguousarray(values), panels[..., :-SCALE_BYTES])
    scales_of(panels)[...] = rows.scales.reshape(len(panels), PANEL_ROWS, -1).swapaxes(1, 2)


def _pack_int8(rows: np.ndarray, panels: np.ndarray) -> None:
    with np.errstate(all="ignore"):  # weights out of range show as scales that are not finite
        values, scales = quantise_int8(rows)
    interleave(values, panels[..., : PANEL_ROWS * INT8_COLUMNS])
    scales_of(panels)[...] = scales.reshape(len(panels), PANEL_ROWS, -1).swapaxes(1, 2)


def pack_screen(q8_panels: np.ndarray, q4_panels: np.ndarray) -> None:
    """Write a 4-bit copy of q8 panels, taking for each block the best of a few least-squares scales."""
    count, blocks, _ = q8_panels.shape
    values = q8_panels[..., :-SCALE_BYTES].view(np.int8).reshape(count, blocks, 8, PANEL_ROWS, 4)
    # Columns first, so that a sum over a block adds whole vectors. Sums of these small integers are exact.
    exact = values.transpose(2, 4, 0, 3, 1).astype(np.float32, order="C").reshape(BLOCK_COLUMNS, -1)
    highest = exact.max(axis=0)
    lowest = exact.min(axis=0)
    toward_negative = reciprocal(-np.where(highest > -lowest, highest, lowest))  # only -8 has no opposite
    rounded = np.empty_like(exact)

    def fit(level: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Round at this level; give the best step for that rounding and the squared error it removes."""
        np.multiply(exact, toward_negative * level, out=rounded)
        np.clip(np.rint(rounded, out=rounded), -8, 7, out=rounded)
        overlap = np.einsum("kb,kb->b", exact, rounded)
        step = overlap / np.maximum(np.einsum("kb,kb->b", rounded, rounded), 1)
        return step, step * overlap

    best = np.argmax([fit(level)[1] for level in _SCREEN_LEVELS], axis=0)
    step, _ = fit(np.array(_SCREEN_LEVELS, np.float32)[best])
    scales = step.reshape(-1, blocks) * scales_of(q8_panels).swapaxes(1, 2).reshape(-1, blocks)
    nibbles = rounded.astype(np.int8).T.reshape(-1, blocks, BLOCK_COLUMNS)
    pack_rows(Blocks(nibbles, scales.astype(np.float16), "q4"), "q4", q4_panels)


def scales_of(panels: np.ndarray) -> np.ndarray:
    """A view of the scales of quantised panels: [panels, blocks, 16 for each field]."""
    if type_of(panels) == "int8":
        return panels[..., PANEL_ROWS * INT8_COLUMNS :].view(np.float32)
    block = BLOCKS[type_of(panels)]
    return panels[..., block.size - SCALE_BYTES * block.half_fields :].view(np.float16)


def is_finite(panels: np.ndarray) -> bool:
    if type_of(panels) == "bf16":
        return bool((panels.view(np.uint16) & 0x7FFF).max() < 0x7F80)
    if type_of(panels) == "mxfp4":  # scales past float16's range, as for the other types
        return bool(panels[..., -PANEL_ROWS:].max() < 128 + 16)
    return bool(np.isfinite(scales_of(panels)).all())


def interleave(rows: np.ndarray, panels: np.ndarray) -> None:
    count, blocks, _ = panels.shape
    words = rows.view(np.uint32).reshape(count, PANEL_ROWS, blocks, -1)
    panels.view(np.uint32).reshape(count, blocks, -1, PANEL_ROWS)[...] = words.transpose(0, 2, 3, 1)
