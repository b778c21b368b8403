"""From a text's pooled states to its vector."""

from collections.abc import Sequence

import jax
import numpy as np
import xxhash

from gemma_engine.execution.programs import compile_for
from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.loading.formats.checkpoint import Dense
from gemma_engine.loading.packing.panels import pack_matrix
from gemma_engine.ops import Ops
from gemma_engine.readouts.vectors import unit_vector
from gemma_engine.sampling.scores import exp


class DenseLayer:
    """It runs on the kernels, since BLAS would order its sums by the CPU."""

    def __init__(self, dense: Dense, ops: Ops) -> None:
        matrix = dense.weight.read()
        packed = pack_matrix(np.pad(matrix, [(0, -size % BLOCK_COLUMNS) for size in matrix.shape]), "bf16")
        self._bias = dense.bias.read_vector() if dense.bias else np.zeros(len(matrix), np.float32)
        self._has_tanh = dense.has_tanh
        self._weights = jax.device_put(packed[None])
        self._input = np.zeros((1, packed.shape[1] * BLOCK_COLUMNS), np.float32)
        self._multiply = compile_for(
            lambda x, weights: ops.linear(x, weights, 0, 1), self._input, self._weights
        )
        self.digest = xxhash.xxh3_128_hexdigest(
            packed.tobytes() + self._bias.tobytes() + bytes(dense.has_tanh)
        )

    def __call__(self, x: np.ndarray) -> np.ndarray:
        self._input[0, : len(x)] = x
        x = np.asarray(self._multiply(self._input, self._weights))[0, : len(self._bias)] + self._bias
        if not self._has_tanh:
            return x
        return np.array([1 - 2 / (exp(2 * each) + 1) for each in x.clip(-20, 20).tolist()])


def embed(pooled: np.ndarray, layers: Sequence[DenseLayer]) -> bytes | None:
    """None if it is not finite."""
    for layer in layers:
        pooled = layer(pooled) if np.isfinite(pooled).all() else pooled
    return unit_vector(pooled).tobytes() if np.isfinite(pooled).all() else None
