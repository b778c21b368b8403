"""Packed panels back to float32, in jax.numpy. kernels.h gives their layout."""

import jax.numpy as jnp
import numpy as np
from gguf import quants
from jax import Array, lax

from gemma_engine.kernels.layout import BLOCKS, INT8_COLUMNS, INT8_SIGNS, PANEL_ROWS, type_of
from gemma_engine.types import WeightType


def int8_turn() -> np.ndarray:
    """The matrix that multiplies each 128 activations before they meet int8 weights."""
    indices = np.arange(INT8_COLUMNS)
    parities = np.array([index.bit_count() % 2 for index in range(INT8_COLUMNS)])
    return ((1 - 2 * parities[indices[:, None] & indices]) * INT8_SIGNS).astype(np.float32)


def unpack(panels: Array) -> Array:
    """[..., blocks, bytes] gives [..., 16, inputs]."""
    type = type_of(panels)
    outer = panels.shape[:-1]

    def floats(data: Array, dtype: jnp.dtype) -> Array:
        return lax.bitcast_convert_type(data.reshape(*data.shape[:-1], -1, 2), dtype).astype(jnp.float32)

    end = panels.shape[-1] - PANEL_ROWS * {"mxfp4": 1, "int8": 4}.get(type, 2 * BLOCKS[type].half_fields)
    rows = (
        panels[..., :end].reshape(*outer, -1, PANEL_ROWS, 4).swapaxes(-2, -3).reshape(*outer, PANEL_ROWS, -1)
    )
    if type == "bf16":
        weights = floats(rows, jnp.bfloat16)
    elif type == "int8":
        scales = lax.bitcast_convert_type(panels[..., end:].reshape(*outer, PANEL_ROWS, 1, 4), jnp.float32)
        weights = (rows - 128.0) @ int8_turn() * scales
    elif type == "mxfp4":
        powers = lax.bitcast_convert_type(panels[..., end:, None].astype(jnp.int32) << 23, jnp.float32)
        weights = jnp.array(quants.MXFP4.kvalues)[_fields(rows, 16, 4)] * (powers / 2)
    else:
        fields = floats(panels[..., end:], jnp.float16).reshape(*outer, -1, PANEL_ROWS, 1)
        weights = _dequantise(type, rows, *jnp.unstack(fields, axis=-3))
    return weights.swapaxes(-2, -3).reshape(*outer[:-1], PANEL_ROWS, -1)


def _dequantise(type: WeightType, data: Array, *halves: Array) -> Array:
    """From the bytes of one row's block, and its float16 fields."""
    scale = halves[0]
    second = halves[-1]
    levels = jnp.array(quants.IQ4_NL.kvalues)
    match type:
        case "q8":
            return data.astype(jnp.int8) * scale
        case "q4":
            return (_fields(data, 4, 4) - 8) * scale
        case "q4_1":
            return _fields(data, 16, 4) * scale + second
        case "q5_0" | "q5_1":
            values = _fields(data[..., :16], 16, 4) + 16 * _fields(data[..., 16:], 4, 1)
            return (values - 16) * scale if type == "q5_0" else values * scale + second
        case "iq4_nl":
            return _scaled(levels[_fields(data, 16, 4)], jnp.concatenate(halves, axis=-1))
        case "iq4_xs":
            return _scaled(levels[_fields(data[..., :128], 16, 4)], scale * data[..., 128:].astype(jnp.int8))
        case "q3_k":
            values = _fields(data[..., 32:96], 32, 2) + 4 * _fields(data[..., :32], 32, 1) - 4
            return _scaled(values, scale * data[..., 96:].astype(jnp.int8))
        case "iq3_s":
            return _scaled(_iq3_values(data), scale * (1 + 2 * _fields(data[..., 104:], 1, 4)))
        case "q6_k":
            values = _fields(data[..., :128], 64, 4) + 16 * _fields(data[..., 128:192], 32, 2) - 32
            return _scaled(values, scale * data[..., 192:].astype(jnp.int8))
    return _with_minimums(type, data, scale, second)


def _scaled(values: Array, scales: Array) -> Array:
    """Each scale is for an equal run of the values."""
    return values * jnp.repeat(scales, values.shape[-1] // scales.shape[-1], axis=-1)


def _iq3_values(data: Array) -> Array:
    quants.IQ3_S.init_grid()
    entries = data[..., :64] + 256 * _fields(data[..., 64:72], 1, 1).astype(jnp.int32)
    magnitudes = jnp.asarray(quants.IQ3_S.grid).reshape(512, 4)[entries]
    return magnitudes.reshape(*data.shape[:-1], -1) * (1 - 2 * _fields(data[..., 72:104], 4, 1))


def _with_minimums(type: WeightType, data: Array, scale: Array, minimum: Array) -> Array:
    """Q4_K and Q5_K."""
    fifth_bits = _fields(data[..., 12:44], 32, 1) if type == "q5_k" else 0
    values = _fields(data[..., -128:], 32, 4) + 16 * fifth_bits

    def six_bits(own: Array, shift: int) -> Array:
        later = (data[..., 8:12] >> shift & 15) | (own >> 6 << 4)
        return jnp.repeat(jnp.concatenate([own & 63, later], axis=-1), 32, axis=-1)

    return scale * six_bits(data[..., :4], 0) * values - minimum * six_bits(data[..., 4:8], 4)


def _fields(data: Array, run: int, bits: int) -> Array:
    """From each run of bytes, the lowest `bits` of every byte, then the next, and so on."""
    shifts = jnp.arange(0, 8, bits, dtype=jnp.uint8)[:, None]
    fields = data.reshape(*data.shape[:-1], -1, 1, run) >> shifts & (2**bits - 1)
    return fields.reshape(*data.shape[:-1], -1).astype(jnp.int8)
