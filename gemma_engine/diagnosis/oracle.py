"""The model again, in float32 NumPy with no cache and no batch.

It shares the family's order of blocks with the decoder, but none of the arithmetic.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from gemma_engine.diagnosis.matrices import Matrices, Matrix
from gemma_engine.layers import Architecture, LayerContext
from gemma_engine.ops import Ops, PagedCache
from gemma_engine.types import Activation, LayerSpec


@dataclass(frozen=True)
class Oracle:
    """Given packed matrices it rounds what the kernels round, so that only a fault is left to differ."""

    architecture: Architecture
    matrices: Matrices
    vectors: Mapping[str, np.ndarray]

    def embed(self, tokens: list[int]) -> np.ndarray:
        table = self.matrices("embedding", 0)
        rows = {token: table.read(slice(token // 16 * 16, token + 1))[-1] for token in set(tokens)}
        return np.stack([rows[token] for token in tokens]) * np.float32(
            self.architecture.config.embedding_scale
        )

    def layer(self, x: np.ndarray, index: int) -> np.ndarray:
        architecture, config = self.architecture, self.architecture.config
        spec = config.layers[index]
        weights: dict[str, Any] = {}
        for name, array in architecture.arrays_of(spec).items():
            weight = architecture.stacks[array].weight
            weights[name] = (
                [self.matrices(role, index) for role in weight.parts]
                if weight.is_matrix
                else self.vectors[array]
            )
        frequencies = (
            1 / spec.rope.base ** np.linspace(0, 1, spec.head_dim // 2, endpoint=False) / spec.rope.divisors
        )
        angles = np.arange(len(x), dtype=np.float32)[:, None] * frequencies.astype(np.float32)
        unused: Any = None
        context = LayerContext(
            config=config,
            spec=spec,
            ops=cast(Ops, _NumpyOps(rounds_cache=self.matrices("embedding", 0).precision is not None)),
            batch=unused,
            rotations=np.exp(1j * angles),
            weights=weights,
            index=architecture.index_in_stack[index],
            cache=PagedCache(unused, unused),
            index_in_cache=0,
            rows=len(x),
            output_rows=len(x),
        )
        return np.asarray(architecture.layer(context, cast(Any, x)))

    def logits(self, x: np.ndarray) -> np.ndarray:
        normed = _norm(x, self.vectors["final_norm"][0], self.architecture.config.norm_eps)
        return _product(normed, self.matrices(self.architecture.head, 0))


@dataclass(frozen=True)
class _NumpyOps:
    """The `Ops` that a layer calls. All rows are one text, and a matrix is the list of its parts."""

    rounds_cache: bool

    def linear(self, x: np.ndarray, parts: list[Matrix], *_: int) -> np.ndarray:
        return np.concatenate([_product(x, part) for part in parts], axis=1)

    def gated_linear(self, x: np.ndarray, parts: list[Matrix], *_: int, activation: Activation) -> np.ndarray:
        gate, up = (_product(x, part) for part in parts)
        inner = 0.7978845608 * (gate + 0.044715 * gate * gate * gate) if activation == "gelu" else gate / 2
        return gate / 2 * (1 + np.tanh(inner)) * up

    def rms_norm(self, x: np.ndarray, gains: np.ndarray, layer: int, _: int, *, eps: float) -> np.ndarray:
        return _norm(x, gains[layer], eps)

    def add_residual(
        self, x: np.ndarray, update: np.ndarray, gains: np.ndarray | None, layer: int, _: int, *, eps: float
    ) -> np.ndarray:
        return x + (update if gains is None else _norm(update, gains[layer], eps))

    def rotate(
        self,
        qkv: np.ndarray,
        turns: np.ndarray,
        gains: tuple[np.ndarray, np.ndarray] | None,
        layer: int,
        _: int,
        *,
        kv_heads: int,
        eps: float,
    ) -> np.ndarray:
        def turned(heads: np.ndarray, which: int) -> np.ndarray:
            real, imaginary = np.split(_norm(heads, gains[which][layer], eps) if gains else heads, 2, axis=-1)
            pairs = (real + 1j * imaginary) * turns
            return np.concatenate([pairs.real, pairs.imag], axis=-1)

        queries, keys, values = _heads(qkv, kv_heads, 2 * turns.shape[1])
        return np.concatenate([*turned(queries, 0), *turned(keys, 1), *values], axis=1)

    def attend(self, qkv: np.ndarray, *_: object, spec: LayerSpec) -> tuple[np.ndarray, None]:
        queries, keys, values = _heads(qkv, spec.kv_heads, spec.head_dim)
        if self.rounds_cache:
            keys, values = (part.astype(np.float16).astype(np.float32) for part in (keys, values))
        distance = np.subtract.outer(range(len(qkv)), range(len(qkv)))
        visible = (distance >= 0) & (distance < (spec.window or len(qkv)))
        outputs = []
        for head, query in enumerate(queries):
            shared = head * spec.kv_heads // spec.heads
            scores = np.where(visible, query @ keys[shared].T * spec.query_scale, -np.inf)
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            outputs.append(weights @ values[shared] / weights.sum(axis=1, keepdims=True))
        return np.concatenate(outputs, axis=1), None


def _heads(qkv: np.ndarray, kv_heads: int, head_dim: int) -> list[np.ndarray]:
    """Queries, keys and values, each [heads, rows, head size]."""
    return np.split(qkv.reshape(len(qkv), -1, head_dim).swapaxes(0, 1), [-2 * kv_heads, -kv_heads])


def _product(x: np.ndarray, matrix: Matrix) -> np.ndarray:
    if matrix.precision not in (None, "bf16"):
        blocks = x.reshape(-1, 32)
        steps = np.abs(blocks).max(axis=1, keepdims=True).clip(1e-30) / 127
        x = (np.round(blocks / steps) * steps).reshape(x.shape)
    return np.concatenate([x @ part.T for part in matrix.parts()], axis=1)


def _norm(x: np.ndarray, gains: np.ndarray, eps: float) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * gains
