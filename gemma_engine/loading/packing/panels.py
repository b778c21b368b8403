"""The layout in which the kernels read a matrix.

An (out, in) matrix becomes uint8 [out / 16, in / 32, B]: panels of 16 rows, cut into blocks of 32 columns.
With r the row in the panel and k the column in the block, the B bytes are

    bf16  bfloat16 [k / 2][r][k % 2]
    q8    int8 [k / 4][r][k % 4], then float16 scales [r]    weight = value * scale
    q4    uint8 [k / 8][r][k % 4], then float16 scales [r]   weight = (nibble - 8) * scale,
          with the low nibble for k % 8 < 4 and the high one for the rest

So each row of a panel is one 32-bit lane of a vector, and packing is a transposition of 32-bit words.
GGUF's K-quants and Q5_0 are transposed in the same way, bits unchanged: `pack_blocks`.
"""

from collections.abc import Iterator

import numpy as np
from ml_dtypes import bfloat16

from gemma_engine.kernels.layout import (
    BLOCK_BYTES,
    BLOCK_COLUMNS,
    PANEL_ROWS,
    half_fields,
    stored_columns,
    type_of,
)
from gemma_engine.loading.formats.tensors import Blocks
from gemma_engine.types import Precision, WeightType

SCALE_BYTES = 2 * PANEL_ROWS

_CHUNK_WEIGHTS = 1 << 18  # a chunk's float32 temporaries stay in the processor's cache
_ALMOST_HALF = np.nextafter(np.float32(0.5), np.float32(0))  # adding 0.5 would carry 0.49999997 up to 1
_SCREEN_LEVELS = (7.0, 7.5, 8.0, 8.6)  # where a block's largest weight may land, in steps of its scale


def packed_shape(rows: int, columns: int, type: WeightType) -> tuple[int, int, int]:
    return -(-rows // PANEL_ROWS), columns // stored_columns(type), BLOCK_BYTES[type]


def chunks(panels: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Cut a packed matrix into small runs of panels, each with the rows that it holds."""
    step = max(1, _CHUNK_WEIGHTS // (panels.shape[1] * PANEL_ROWS * stored_columns(type_of(panels))))
    for first in range(0, len(panels), step):
        run = panels[first : first + step]
        yield slice(first * PANEL_ROWS, (first + len(run)) * PANEL_ROWS), run


def pack_matrix(matrix: np.ndarray, precision: Precision) -> np.ndarray:
    """Pack a float matrix [out, in]."""
    rows, columns = matrix.shape
    if rows % PANEL_ROWS or columns % BLOCK_COLUMNS:
        raise ValueError(f"a {rows} x {columns} matrix is not made of whole 16 x 32 blocks")
    packed = np.empty(packed_shape(rows, columns, precision), np.uint8)
    for span, panels in chunks(packed):
        pack_rows(matrix[span], precision, panels)
    return packed


def unpack_bf16(panels: np.ndarray) -> np.ndarray:
    """The float32 matrix [out, in] that bf16 panels hold."""
    words = panels.view(np.uint32).reshape(len(panels), -1, PANEL_ROWS).swapaxes(1, 2)
    return np.ascontiguousarray(words).view(bfloat16).reshape(len(panels) * PANEL_ROWS, -1).astype(np.float32)


def pack_rows(rows: np.ndarray | Blocks, precision: Precision, panels: np.ndarray) -> None:
    """Write rows into `panels`. Quantised values that fit the precision are copied as they are."""
    if isinstance(rows, Blocks) and precision not in (rows.precision, "q8"):
        rows = rows.dequantise()
    if not isinstance(rows, Blocks):
        if precision == "bf16":
            _interleave(np.ascontiguousarray(rows, bfloat16), panels)
            return
        weights = np.ascontiguousarray(rows, np.float32).reshape(len(rows), -1, BLOCK_COLUMNS)
        with np.errstate(all="ignore"):  # weights out of range show as scales that are not finite
            rows = _quantise_q8(weights) if precision == "q8" else _quantise_q4(weights)
    values = rows.values
    if precision == "q4":
        words = np.add(values, 8, order="C").view(np.uint32)
        values = words[..., 0::2] | words[..., 1::2] << 4
    _interleave(np.ascontiguousarray(values), panels[..., :-SCALE_BYTES])
    scales_of(panels)[...] = rows.scales.reshape(len(panels), PANEL_ROWS, -1).swapaxes(1, 2)


def pack_blocks(stored: np.ndarray, panels: np.ndarray) -> None:
    """Write rows of GGUF's own blocks into panels of the same type: Q5_0 or a K-quant."""
    type = type_of(panels)
    blocks, size = stored.reshape(len(stored), panels.shape[1], -1), 2 * half_fields(type)
    halves, rest = (
        (blocks[..., -2:], blocks[..., :-2]) if type == "q6_k" else np.split(blocks, [size], axis=-1)
    )
    if type == "q5_0":  # its fifth bits are in the order of the columns, and go to the bytes of their nibbles
        fifth = np.unpackbits(rest[..., :4], axis=-1, bitorder="little").reshape(*rest.shape[:2], 8, 4)
        rest = np.concatenate(
            [rest[..., 4:], np.packbits(fifth, axis=2, bitorder="little")[:, :, 0]], axis=-1
        )
    _interleave(np.ascontiguousarray(rest), panels[..., : -size * PANEL_ROWS])
    fields = (
        np.ascontiguousarray(halves).view(np.float16).reshape(len(panels), PANEL_ROWS, panels.shape[1], -1)
    )
    scales_of(panels)[...] = fields.transpose(0, 2, 3, 1).reshape(*panels.shape[:2], -1)


def pack_screen(q8_panels: np.ndarray, q4_panels: np.ndarray) -> None:
    """Write a 4-bit copy of q8 panels, taking for each block the best of a few least-squares scales."""
    count, blocks, _ = q8_panels.shape
    values = q8_panels[..., :-SCALE_BYTES].view(np.int8).reshape(count, blocks, 8, PANEL_ROWS, 4)
    # Columns first, so that a sum over a block adds whole vectors. Sums of these small integers are exact.
    exact = values.transpose(2, 4, 0, 3, 1).astype(np.float32, order="C").reshape(BLOCK_COLUMNS, -1)
    highest, lowest = exact.max(axis=0), exact.min(axis=0)
    toward_negative = _reciprocal(-np.where(highest > -lowest, highest, lowest))  # only -8 has no opposite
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
    """A view of the scales of quantised panels: float16 [panels, blocks, 16 for each field]."""
    return panels[..., -SCALE_BYTES * half_fields(type_of(panels)) :].view(np.float16)


def is_finite(panels: np.ndarray) -> bool:
    if type_of(panels) == "bf16":
        return bool((panels.view(np.uint16) & 0x7FFF).max() < 0x7F80)
    return bool(np.isfinite(scales_of(panels)).all())


def _interleave(rows: np.ndarray, panels: np.ndarray) -> None:
    count, blocks, _ = panels.shape
    words = rows.view(np.uint32).reshape(count, PANEL_ROWS, blocks, -1)
    panels.view(np.uint32).reshape(count, blocks, -1, PANEL_ROWS)[...] = words.transpose(0, 2, 3, 1)


def _quantise_q8(weights: np.ndarray) -> Blocks:
    """Q8_0: the largest magnitude becomes 127, and halves round away from zero."""
    scales = np.abs(weights).max(axis=-1) / 127
    scaled = weights * _reciprocal(scales)[..., None]
    scaled += np.copysign(_ALMOST_HALF, scaled)
    return Blocks(scaled.astype(np.int8), scales.astype(np.float16), "q8")


def _quantise_q4(weights: np.ndarray) -> Blocks:
    """Q4_0: the first weight of the largest magnitude becomes -8, and halves round up."""
    scales = np.take_along_axis(weights, np.abs(weights).argmax(axis=-1, keepdims=True), axis=-1) / -8
    nibbles = (weights * _reciprocal(scales) + 8.5).astype(np.int8)
    return Blocks(np.minimum(nibbles, 15) - 8, scales[..., 0].astype(np.float16), "q4")


def _reciprocal(scales: np.ndarray) -> np.ndarray:
    usable = np.abs(scales) >= np.finfo(np.float32).tiny
    return np.divide(1, scales, out=np.zeros_like(scales), where=usable)
