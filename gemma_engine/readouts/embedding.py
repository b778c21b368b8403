"""From a text's pooled states to its vector."""

from collections.abc import Sequence

import jax
import numpy as np
import xxhash
from jax import Array

from gemma_engine.execution.programs import compile_for
from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.loading.formats.checkpoint import Dense
from gemma_engine.loading.packing.panels import pack_matrix
from gemma_engine.ops import Ops
from gemma_engine.readouts.vectors import unit_vector


class DenseLayer:
    """It runs on the kernels, since BLAS would order its sums by the CPU."""

    def __init__(self, dense: Dense, ops: Ops) -> None:
        matrix = dense.weight.read()
        padded = np.pad(matrix, [(0, -size % BLOCK_COLUMNS) for size in matrix.shape])
        packed = pack_matrix(padded, "bf16")
        bias = np.zeros(len(padded), np.float32)
        bias[: len(matrix)] = dense.bias.read_vector() if dense.bias else 0

        def apply(x: Array, weights: Array, biases: Array) -> Array:
            x = ops.evaluate(ops.add_bias(ops.linear(x, weights, 0, 1), biases, 0), 1)
            return ops.soft_cap(x, 1, cap=1) if dense.has_tanh else x

        self._outputs = len(matrix)
        self._weights = jax.device_put((packed[None], bias[None]))
        self._input = np.zeros((1, padded.shape[1]), np.float32)
        self._apply = compile_for(apply, self._input, *self._weights)
        self.digest = xxhash.xxh3_128_hexdigest(packed.tobytes() + bias.tobytes() + bytes(dense.has_tanh))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        self._input[0, : len(x)] = x
        return np.asarray(self._apply(self._input, *self._weights))[0, : self._outputs]


def embed(pooled: np.ndarray, layers: Sequence[DenseLayer], is_score: bool) -> bytes | None:
    """None if it is not finite."""
    for layer in layers:
        pooled = layer(pooled) if np.isfinite(pooled).all() else pooled
    if not np.isfinite(pooled).all():
        return None
    return (pooled.astype("<f4") if is_score else unit_vector(pooled)).tobytes()
