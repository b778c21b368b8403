"""Packed panels back to float32, in jax.numpy. kernels.h gives their layout."""

import jax.numpy as jnp
from jax import Array, lax

from gemma_engine.kernels.layout import PANEL_ROWS, half_fields, type_of
from gemma_engine.types import WeightType


def unpack(panels: Array) -> Array:
    """[..., blocks, bytes] gives [..., 16, inputs]."""
    type, outer = type_of(panels), panels.shape[:-1]

    def floats(data: Array, dtype: jnp.dtype) -> Array:
        return lax.bitcast_convert_type(data.reshape(*data.shape[:-1], -1, 2), dtype).astype(jnp.float32)

    end = panels.shape[-1] - (0 if type == "bf16" else 2 * PANEL_ROWS * half_fields(type))
    rows = (
        panels[..., :end].reshape(*outer, -1, PANEL_ROWS, 4).swapaxes(-2, -3).reshape(*outer, PANEL_ROWS, -1)
    )
    if type == "bf16":
        weights = floats(rows, jnp.bfloat16)
    else:
        fields = floats(panels[..., end:], jnp.float16).reshape(*outer, -1, PANEL_ROWS, 1)
        weights = _dequantise(type, rows, *jnp.unstack(fields, axis=-3))
    return weights.swapaxes(-2, -3).reshape(*outer[:-1], PANEL_ROWS, -1)


def _dequantise(type: WeightType, data: Array, scale: Array, minimum: Array | None = None) -> Array:
    """From the bytes of one row's block, less its float16."""
    if type == "q8":
        return data.astype(jnp.int8) * scale
    if type == "q4":
        return (_fields(data, 4, 4) - 8) * scale
    if type == "q5_0":
        return (_fields(data[..., :16], 16, 4) + 16 * _fields(data[..., 16:], 4, 1) - 16) * scale
    if type == "q6_k":
        values = _fields(data[..., :128], 64, 4) + 16 * _fields(data[..., 128:192], 32, 2) - 32
        return values * jnp.repeat(scale * data[..., 192:].astype(jnp.int8), 16, axis=-1)
    values = _fields(data[..., -128:], 32, 4) + (
        16 * _fields(data[..., 12:44], 32, 1) if type == "q5_k" else 0
    )

    def six_bits(own: Array, shift: int) -> Array:
        later = (data[..., 8:12] >> shift & 15) | (own >> 6 << 4)
        return jnp.repeat(jnp.concatenate([own & 63, later], axis=-1), 32, axis=-1)

    assert minimum is not None
    return scale * six_bits(data[..., :4], 0) * values - minimum * six_bits(data[..., 4:8], 4)


def _fields(data: Array, run: int, bits: int) -> Array:
    """From each run of bytes, the lowest `bits` of every byte, then the next, and so on."""
    shifts = jnp.arange(0, 8, bits, dtype=jnp.uint8)[:, None]
    fields = data.reshape(*data.shape[:-1], -1, 1, run) >> shifts & (2**bits - 1)
    return fields.reshape(*data.shape[:-1], -1).astype(jnp.int8)
