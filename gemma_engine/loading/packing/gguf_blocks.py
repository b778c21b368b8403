"""GGUF's own blocks into panels of the same type. Bits are moved, and no weight changes.

kernels/kernels.h gives the order in which they end up.
"""

import numpy as np

from gemma_engine.kernels.layout import PANEL_ROWS, type_of
from gemma_engine.loading.packing.panels import interleave, scales_of
from gemma_engine.types import WeightType


def pack_blocks(stored: np.ndarray, panels: np.ndarray) -> None:
    """`stored` is uint8 [rows, bytes]."""
    type = type_of(panels)
    count, blocks, _ = panels.shape
    words, ends = _split(type, stored.reshape(len(stored), blocks, -1))
    interleave(np.concatenate(words, axis=-1), panels[..., : -ends.shape[-1] * PANEL_ROWS])
    if type == "mxfp4":
        panels[..., -PANEL_ROWS:] = ends.reshape(count, PANEL_ROWS, blocks).swapaxes(1, 2)
    else:
        fields = np.ascontiguousarray(ends).view(np.float16).reshape(count, PANEL_ROWS, blocks, -1)
        scales_of(panels)[...] = fields.transpose(0, 2, 3, 1).reshape(count, blocks, -1)


def _split(type: WeightType, blocks: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The parts of each block that become 32-bit words, and the fields that go at its end."""

    def cut(*places: int) -> list[np.ndarray]:
        return np.split(blocks, places, axis=-1)

    match type:
        case "q5_0" | "q5_1":
            halves, fifth_bits, nibbles = cut(-20, -16)
            return [nibbles, _beside_their_columns(fifth_bits)], halves
        case "mxfp4":
            exponent, nibbles = cut(1)
            return [nibbles], exponent
        case "iq4_nl":
            first_scale, first, second_scale, second = cut(2, 18, 20)
            return [first, second], np.concatenate([first_scale, second_scale], axis=-1)
        case "iq4_xs":
            scale, high, low, nibbles = cut(2, 4, 8)
            return [nibbles, _signed_scales(_fields(low, 4, run=1), _fields(high, 2, run=1))], scale
        case "q3_k":
            values, low, high, scale = cut(96, 104, 108)
            return [values, _signed_scales(_fields(low, 4, run=8), _fields(high, 2, run=4))], scale
        case "iq3_s":
            scale, entries, signs, scales = cut(2, 74, 106)
            return [entries, _beside_their_columns(signs), scales], scale
        case "q6_k":
            rest, scale = cut(-2)
            return [rest], scale
    halves, rest = cut(4)  # Q4_1, Q4_K and Q5_K
    return [rest], halves


def _beside_their_columns(bits: np.ndarray) -> np.ndarray:
    """In each word, the bit of column k goes from bit k to bit k / 4 of byte k % 4."""
    by_column = np.unpackbits(bits, axis=-1, bitorder="little").reshape(-1, 8, 4)
    return np.packbits(by_column.swapaxes(1, 2).ravel(), bitorder="little").reshape(bits.shape)


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """From each run of bytes, the lowest `bits` of every byte, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = data.reshape(*data.shape[:-1], -1, 1, run) >> shifts & (2**bits - 1)
    return fields.reshape(*data.shape[:-1], -1)


def _signed_scales(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Six bits less 32, as the byte of an int8."""
    return (low | high << 4) - np.uint8(32)
