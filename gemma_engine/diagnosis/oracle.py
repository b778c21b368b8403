"""The model again, in float32 NumPy with no cache and no batch.

It shares the family's order of blocks with the decoder, but none of the arithmetic.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
from ml_dtypes import bfloat16

from gemma_engine.diagnosis.matrices import Matrices, Matrix
from gemma_engine.kernels.layout import BLOCK_COLUMNS, INT8_COLUMNS, INT8_LONGEST_INPUT_RUN
from gemma_engine.layers import Architecture, DecoderContext
from gemma_engine.layers.architecture import LAYER_TABLE
from gemma_engine.layers.context import PerLayerInputs
from gemma_engine.ops import Batch, DeltaWeights, Ops, PagedCache, Turning
from gemma_engine.ops.unfused import Unfused
from gemma_engine.ops.unpacking import int8_turn
from gemma_engine.types import Activation, CacheSpec, LayerSpec, Recurrence

# Of the spread of a row's scores: rounding may choose another expert than one so little ahead.
CLOSE_CALL = 0.05
ATTENTION_LEVELS = 10_000  # about as coarse as the kernels' rounding of queries, keys and values


@dataclass
class Trace:
    """One text on its way through the layers."""

    tokens: list[int]
    embedded: np.ndarray
    x: np.ndarray  # the next layer's input
    # By cache group, the last layer that wrote to it: its index and input, and its keys and values.
    writers: dict[CacheSpec, tuple[int, np.ndarray]] = field(default_factory=dict)
    cached: dict[CacheSpec, list[np.ndarray]] = field(default_factory=dict)
    close_calls: np.ndarray | bool = False  # the rows for which the last layer's router hardly chose


@dataclass(frozen=True)
class Oracle:
    """Given packed matrices it rounds what the kernels round, so that only a fault is left to differ."""

    architecture: Architecture
    matrices: Matrices
    vectors: Mapping[str, np.ndarray]
    bf16_dots: bool

    def embed(self, tokens: list[int]) -> Trace:
        x = _look_up(self.matrices("embedding", 0), tokens, self.architecture.config.embedding_scale)
        return Trace(tokens, x, x)

    def layer_embeddings(self, tokens: list[int], index: int) -> np.ndarray:
        return _look_up(
            self.matrices(LAYER_TABLE, 0), np.array(tokens) * len(self.architecture.config.layers) + index, 1
        )

    def layer(self, trace: Trace, index: int) -> Trace:
        architecture = self.architecture
        config = self.architecture.config
        x = trace.x
        spec = config.layers[index]
        weights: dict[str, Any] = {}
        for name, array in architecture.arrays_of(spec).items():
            weight = architecture.stacks[array].weight
            if weight.is_matrix:
                weights[name] = [self.matrices(role, index) for role in weight.parts]
            else:
                weights[name] = self.vectors[array]
        pairs = (spec.rope.width or spec.head_dim) // 2
        frequencies = 1 / spec.rope.base ** np.linspace(0, 1, pairs, endpoint=False) / spec.rope.divisors
        angles = np.arange(len(x), dtype=np.float32)[:, None] * frequencies.astype(np.float32)
        ops = _NumpyOps(self.bf16_dots, rounds_attention=self.matrices("embedding", 0).precision is not None)
        unused: Any = None
        per_layer_inputs = None
        if spec.per_layer_width:
            looked_up: Any = self.layer_embeddings(trace.tokens, index)
            per_layer_inputs = PerLayerInputs(cast(Any, trace.embedded), looked_up, table_rows=unused)
        ctx = DecoderContext(
            config=config,
            spec=spec,
            ops=cast(Ops, ops),
            batch=Batch(unused, unused, unused, len(x), len(x)),
            rotations=np.exp(1j * angles),
            weights=weights,
            layer=architecture.index_in_stack[index],
            layer_in_cache=0,
            rows=len(x),
            output_rows=len(x),
            per_layer_inputs=per_layer_inputs,
        )
        cache = PagedCache(cast(Any, trace.cached.get(spec.cache)), page_tables=unused)
        output, cache = architecture.forward(ctx, cast(Any, x), cache)
        writers = trace.writers if spec.kv == "shared" else trace.writers | {spec.cache: (index, x)}
        cached = trace.cached | {spec.cache: cast(Any, cache.pages)}
        return Trace(trace.tokens, trace.embedded, np.asarray(output), writers, cached, ops.close_calls)

    def logits(self, x: np.ndarray) -> np.ndarray:
        config = self.architecture.config
        hidden = _norm(x, self.vectors["final_norm"][0], config.norm_eps)
        logits = _product(hidden, self.matrices(self.architecture.head, 0), self.bf16_dots)
        return config.logit_cap * np.tanh(logits / config.logit_cap) if config.logit_cap else logits


@dataclass
class _NumpyOps(Unfused):
    """The `Ops` that a layer calls. All rows are one text, and a matrix is the list of its parts."""

    bf16_dots: bool
    rounds_attention: bool
    close_calls: np.ndarray | bool = False

    @property
    def precise(self) -> "_NumpyOps":
        return replace(self, bf16_dots=False)

    def embed(self, rows: np.ndarray, *_: object, scale: float) -> np.ndarray:
        return rows * np.float32(scale)  # they have been looked up

    def linear(self, x: np.ndarray, parts: list[Matrix], *_: object) -> np.ndarray:
        return np.concatenate([_product(x, part, self.bf16_dots) for part in parts], axis=1)

    def gated_linear(
        self, x: np.ndarray, parts: list[Matrix], *_: object, activation: Activation
    ) -> np.ndarray:
        gate, up = (_product(x, part, self.bf16_dots) for part in parts)
        return self.gate(gate, up, activation=activation)

    def gate(self, gate: np.ndarray, up: np.ndarray, *, activation: str) -> np.ndarray:
        if activation == "sigmoid":
            return _sigmoid(gate) * up
        inner = 0.7978845608 * (gate + 0.044715 * gate * gate * gate) if activation == "gelu" else gate / 2
        return gate / 2 * (1 + np.tanh(inner)) * up

    def route(
        self, scores: np.ndarray, scales: np.ndarray, layer: int, _: int, *, chosen: int, scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        ranking = np.argsort(-scores, axis=1)
        ranked = np.take_along_axis(scores, ranking, axis=1) * np.float32(scale)
        if chosen < scores.shape[1]:
            self.close_calls = ranked[:, chosen - 1] - ranked[:, chosen] < CLOSE_CALL * ranked.std(axis=1)
        weights = np.exp(ranked[:, :chosen] - ranked[:, :1])
        best = ranking[:, :chosen]
        return best, weights / weights.sum(axis=1, keepdims=True) * scales[layer, best]

    def mix_experts(
        self,
        x: np.ndarray,
        routes: tuple[np.ndarray, np.ndarray],
        gate_up: list[Matrix],
        down: list[Matrix],
        *_: int,
        experts: int,
        activation: Activation,
    ) -> np.ndarray:
        chosen, shares = routes
        total = np.zeros_like(x)
        for expert in np.unique(chosen).tolist():
            rows, ranks = np.nonzero(chosen == expert)
            gated = self.gated_linear(
                x[rows], [part.share(expert, experts) for part in gate_up], activation=activation
            )
            total[rows] += shares[rows, ranks, None] * self.linear(gated, [down[0].share(expert, experts)])
        return total

    def add_bias(self, x: np.ndarray, biases: np.ndarray, layer: int) -> np.ndarray:
        return x + biases[layer]

    def rms_norm(self, x: np.ndarray, gains: np.ndarray, layer: int, *, eps: float) -> np.ndarray:
        return _norm(x, gains[layer], eps)

    def rotate(
        self, qkv: np.ndarray, turning: Turning, layer: int, _: int, *, kv_heads: int, head_dim: int
    ) -> np.ndarray:
        turns, gains, normalises_values, eps = cast(Any, turning)

        def turned(heads: np.ndarray, which: int) -> np.ndarray:
            normalised = _norm(heads, gains[which][layer], eps) if gains else heads
            half = turns.shape[-1]
            real, imaginary, still = np.split(normalised, [half, 2 * half], axis=-1)
            pairs = (real + 1j * imaginary) * turns
            return np.concatenate([pairs.real, pairs.imag, still], axis=-1)

        queries, keys, values = _heads(qkv, kv_heads, head_dim)
        values = _norm(values, 1, eps) if normalises_values else values
        return np.concatenate([*turned(queries, 0), *turned(keys, 1), *values], axis=1)

    def attend(
        self, qkv: np.ndarray, cache: Any, *_: object, spec: LayerSpec
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        queries, *own = _heads(qkv, 0 if spec.kv == "shared" else spec.kv_heads, spec.head_dim)
        keys, values = cache.pages if spec.kv == "shared" else own
        if self.rounds_attention:
            queries, keys, values = (
                _round(each, _peaks(each) / ATTENTION_LEVELS) for each in (queries, keys, values)
            )
        distance = np.subtract.outer(range(len(qkv)), range(len(qkv)))
        visible = (distance >= 0) & (distance < (spec.window or len(qkv)))
        outputs = []
        for head, query in enumerate(queries):
            shared = head * spec.kv_heads // spec.heads
            scores = np.where(visible, query @ keys[shared].T * spec.query_scale, -np.inf)
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            outputs.append(weights @ values[shared] / weights.sum(axis=1, keepdims=True))
        return np.concatenate(outputs, axis=1), [keys, values]

    def recur(
        self,
        projected: tuple[np.ndarray, np.ndarray, np.ndarray],
        stacks: DeltaWeights,
        _cache: object,
        _batch: object,
        layer: int,
        _: int,
        *,
        spec: Recurrence,
        eps: float,
    ) -> tuple[np.ndarray, None]:
        taps, rates, rate_biases, gains = (np.asarray(stack)[layer] for stack in stacks)
        mixed, gates = np.split(projected[0], [spec.channels], axis=1)
        rows = len(projected[0])
        decays = np.exp(rates * np.logaddexp(0, projected[1][:, : spec.value_heads] + rate_biases))
        writes = _sigmoid(projected[2][:, : spec.value_heads])

        padded = np.pad(mixed, ((spec.taps - 1, 0), (0, 0)))
        convolved = np.sum([padded[tap : tap + rows] * taps[:, 0, tap] for tap in range(spec.taps)], axis=0)
        key_width = spec.key_heads * spec.key_dim
        *halves, values = np.split(convolved * _sigmoid(convolved), [key_width, 2 * key_width], axis=1)
        queries, keys = (_for_each_value_head(each, spec) for each in halves)
        values = values.reshape(rows, spec.value_heads, -1)

        state = np.zeros((spec.value_heads, spec.key_dim, spec.value_dim), np.float32)
        outputs = np.empty_like(values)
        for row in range(rows):
            state *= decays[row, :, None, None]
            change = writes[row, :, None] * (values[row] - np.einsum("hk,hkv->hv", keys[row], state))
            state += keys[row, :, :, None] * change[:, None]
            outputs[row] = np.einsum("hk,hkv->hv", queries[row], state) * spec.key_dim**-0.5
        return _norm(outputs, gains, eps).reshape(rows, -1) * gates * _sigmoid(gates), None


def _for_each_value_head(flat: np.ndarray, spec: Recurrence) -> np.ndarray:
    """Queries or keys at unit length: [rows, value heads, key size]."""
    heads = flat.reshape(len(flat), spec.key_heads, -1)
    sharers = spec.value_heads // spec.key_heads
    heads = heads / np.sqrt(np.sum(heads * heads, axis=-1, keepdims=True) + 1e-6)
    return np.tile(heads, (1, sharers, 1)) if spec.is_tiled else np.repeat(heads, sharers, axis=1)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _heads(qkv: np.ndarray, kv_heads: int, head_dim: int) -> list[np.ndarray]:
    """Queries, keys and values, each [heads, rows, head size]."""
    heads = qkv.reshape(len(qkv), -1, head_dim).swapaxes(0, 1)
    return np.split(heads, [len(heads) - 2 * kv_heads, len(heads) - kv_heads])


def _look_up(table: Matrix, tokens: Collection[int], scale: float) -> np.ndarray:
    rows = {token: table.read(slice(token // 16 * 16, token + 1))[-1] for token in set(tokens)}
    return np.stack([rows[token] for token in tokens]) * np.float32(scale)


def _product(x: np.ndarray, matrix: Matrix, bf16_dots: bool) -> np.ndarray:
    if matrix.precision == "int8":
        x = _rounded_for_int8(x)
    elif matrix.precision == "bf16":
        x = x.astype(bfloat16).astype(np.float32) if bf16_dots else x
    elif matrix.precision:
        blocks = x.reshape(-1, BLOCK_COLUMNS)
        x = _round(blocks, _peaks(blocks) / 127).reshape(x.shape)
    return np.concatenate([x @ part.T for part in matrix.parts()], axis=1)


def _rounded_for_int8(x: np.ndarray) -> np.ndarray:
    turn = int8_turn()
    turned = x.reshape(-1, INT8_COLUMNS) @ turn.T
    pairs = turned[:, 0::2] + turned[:, 1::2]
    runs = np.sqrt(np.square(turned).reshape(len(turned), -1, 8, 2, 2).sum(axis=(2, 4)))
    longest = runs.max(axis=(1, 2))[:, None]
    steps = np.maximum(np.maximum(_peaks(turned), _peaks(pairs)) / 127, longest / INT8_LONGEST_INPUT_RUN)
    return (_round(turned, steps) @ turn / INT8_COLUMNS).reshape(x.shape)


def _peaks(x: np.ndarray) -> np.ndarray:
    return np.abs(x).max(axis=-1, keepdims=True).clip(1e-30)


def _round(x: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return np.round(x / steps) * steps


def _norm(x: np.ndarray, gains: np.ndarray | int, eps: float) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * gains
