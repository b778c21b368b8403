"""`Ops` as calls to the C++ kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from gemma_engine import kernels
from gemma_engine.kernels.layout import PANEL_ROWS, MixedStack, stored_columns, type_of
from gemma_engine.ops import (
    AttentionWeights,
    Batch,
    Captures,
    DeltaWeights,
    Edits,
    Gate,
    Int,
    Lazy,
    Linear,
    Matrices,
    PagedCache,
    Routes,
    RowLoras,
    Turning,
)
from gemma_engine.ops.call import ACTIVATIONS, Call, or_empty
from gemma_engine.ops.formula import Formula, Kind
from gemma_engine.types import Activation, LayerSpec, Recurrence

RESCORED_PANELS = 256  # loadtest/README.md gives what this loses


@functools.cache
def _target(variant: str, kernel: str) -> str:
    target = f"gemma_{variant}_{kernel}"
    handler = getattr(kernels.load_library(variant), f"gemma_{kernel}")
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
    return target


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def _outputs(weights: Matrices) -> int:
    if isinstance(weights, MixedStack):
        return PANEL_ROWS * sum(part[0].shape[1] for part in weights.parts)
    return PANEL_ROWS * weights.shape[1]


def _like(array: Array) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(array.shape, array.dtype)


class NativeOps:
    def __init__(self, variant: str, bf16_dots: bool = False) -> None:
        self.name = variant
        self._bf16_dots = bf16_dots

    @property
    def precise(self) -> "NativeOps":
        return NativeOps(self.name)

    def progress(self) -> int:
        return kernels.load_library(self.name).gemma_progress()

    def _kernel(self, kernel: str, results: Any, in_place: dict[int, int] | None = None) -> Any:
        return jax.ffi.ffi_call(_target(self.name, kernel), results, input_output_aliases=in_place)

    def _run(self, kernel: str, call: Call, results: Any, in_place: dict[int, int] | None = None) -> Any:
        return self._kernel(kernel, results, in_place)(*call.buffers, **call.attributes)

    def arithmetic(self, has_bf16: bool) -> str:
        return kernels.arithmetic(self.name, has_bf16 and self._bf16_dots)

    def new_pages(self, shape: tuple[int, ...], dtype: str = "int16") -> Array:
        """They take memory only as they are written."""
        return self._kernel("new_pages", ShapeDtypeStruct(shape, dtype))()

    def embed(self, table: Array, tokens: Array, rows: Int, *, scale: float) -> Array:
        kernel = self._kernel("embed", _floats(len(tokens), table.shape[2] * stored_columns(type_of(table))))
        return kernel(table, tokens, rows, scale=np.float32(scale))

    def empty(self, shape: tuple[int, ...]) -> Array:
        return self._kernel("empty", _floats(*shape))()

    def evaluate(self, x: Lazy, rows: Int) -> Array:
        """It writes over its first table, which in a layer is the residual stream."""
        if not isinstance(x, Formula):
            return x
        call = Call(rows)
        call.add_formula(x)
        in_place = {1: 0} if call.buffers[1].shape == x.shape else None
        return self._run("evaluate", call, _floats(*x.shape), in_place)

    def copy(self, x: Array, rows: Int) -> Array:
        call = Call(rows)
        call.add_formula(x)
        return self._run("evaluate", call, _floats(*x.shape))

    def add(self, x: Lazy, other: Lazy) -> Lazy:
        return Formula.of(x).combine(Kind.ADD, other)

    def join(self, x: Lazy, other: Lazy) -> Lazy:
        return Formula.of(x).combine(Kind.JOIN, other)

    def gate(self, gates: Lazy, ups: Lazy, *, activation: Gate) -> Lazy:
        return Formula.of(gates).combine(Kind.GATE, ups, ACTIVATIONS.index(activation))

    def scale(self, x: Lazy, factor: float) -> Lazy:
        return Formula.of(x).then(Kind.SCALE, number=factor)

    def multiply(self, x: Lazy, factors: Array, layer: Int) -> Lazy:
        return Formula.of(x).then(
            Kind.MULTIPLY_ALL if factors.shape[1] == 1 else Kind.MULTIPLY, factors, layer
        )

    def clip(self, x: Lazy, lowest: Array, highest: Array, layer: Int) -> Lazy:
        return Formula.of(x).then(Kind.CLIP, lowest, layer, highest, layer)

    def add_bias(self, x: Lazy, biases: Array, layer: Int) -> Lazy:
        return Formula.of(x).then(Kind.ADD_BIAS, biases, layer)

    def activate(self, x: Lazy, activation: Gate) -> Lazy:
        return Formula.of(x).then(Kind.ACTIVATE, number=ACTIVATIONS.index(activation))

    def rms_norm(self, x: Lazy, gains: Array | None, layer: Int, *, eps: float) -> Lazy:
        return Formula.of(x).then(Kind.RMS_NORM, or_empty(gains), layer, number=eps)

    def layer_norm(self, x: Lazy, gains: Array, biases: Array, layer: Int, *, eps: float) -> Lazy:
        return Formula.of(x).then(Kind.LAYER_NORM, gains, layer, biases, layer, number=eps)

    def linear(
        self, x: Lazy, weights: Matrices, layer: Int, rows: Int, loras: RowLoras | None = None
    ) -> Array:
        call = Call(layer, rows)
        call.add_linear(Linear(weights, loras), self._bf16_dots)
        call.add_formula(x)
        return self._run("linear", call, _floats(x.shape[0], _outputs(weights)))

    def gated_mlp(
        self, x: Lazy, gate_up: Linear, down: Linear, layer: Int, rows: Int, *, activation: Activation
    ) -> Array:
        call = Call(layer, rows)
        call.add_mlp(gate_up, down, activation, self._bf16_dots)
        call.add_formula(x)
        return self._run("gated_mlp", call, _floats(*x.shape))

    def route(
        self, scores: Array, scales: Array, layer: Int, rows: Int, *, chosen: int, scale: float
    ) -> Routes:
        shape = len(scores), chosen
        kernel = self._kernel("route", (ShapeDtypeStruct(shape, jnp.int32), _floats(*shape)))
        return Routes(*kernel(scores, scales, layer, rows, scale=np.float32(scale)))

    def mix_experts(
        self,
        x: Lazy,
        routes: Routes,
        gate_up: Matrices,
        down: Matrices,
        layer: Int,
        rows: Int,
        *,
        experts: int,
        activation: Activation,
    ) -> Array:
        call = Call(layer, rows, *routes)
        call.integers.append(experts)
        call.add_mlp(Linear(gate_up), Linear(down), activation, self._bf16_dots)
        call.add_formula(x)
        return self._run("mix_experts", call, _floats(*x.shape))

    def rotations(self, positions: Array, frequencies: Array, rows: Int) -> Array:
        kernel = self._kernel("rotations", _floats(len(positions), 2 * len(frequencies)))
        return kernel(positions, frequencies, rows)

    def rotate(
        self, qkv: Array, turning: Turning, layer: Int, rows: Int, *, kv_heads: int, head_dim: int
    ) -> Array:
        call = Call(qkv, layer, rows)
        call.integers += [kv_heads, head_dim]
        call.add_turning(turning)
        return self._run("rotate", call, _floats(*qkv.shape), in_place={0: 0})

    def attend(
        self, qkv: Array, cache: PagedCache, batch: Batch, layer: Int, rows: Int, *, spec: LayerSpec
    ) -> tuple[Array, Array]:
        call = Call()
        call.add_cache(cache, batch, layer, rows, spec)
        call.buffers.append(qkv)
        results = _floats(len(qkv), spec.heads * spec.head_dim), _like(cache.pages)
        return self._run("attend", call, results, in_place={0: 1})

    def self_attention(
        self,
        x: Lazy,
        weights: AttentionWeights,
        turning: Turning,
        cache: PagedCache,
        batch: Batch,
        layers: tuple[Int, Int],
        rows: Int,
        *,
        spec: LayerSpec,
    ) -> tuple[Array, Array]:
        layer, layer_in_cache = layers
        call = Call()
        call.add_cache(cache, batch, layer_in_cache, rows, spec)
        call.buffers.append(layer)
        call.add_linear(weights.qkv, self._bf16_dots)
        call.add_linear(weights.output, self._bf16_dots)
        call.buffers.append(or_empty(weights.qkv_biases))
        call.add_turning(turning)
        call.buffers.append(or_empty(weights.gates))
        call.add_formula(x)
        results = _floats(x.shape[0], _outputs(weights.output.matrices)), _like(cache.pages)
        return self._run("self_attention", call, results, in_place={0: 1})

    def log_mel(self, frames: Array, filters: Array, rows: Int, *, floor: float) -> Array:
        kernel = self._kernel("log_mel", _floats(len(frames), filters.shape[1]))
        return kernel(frames, filters, rows, floor=np.float32(floor))

    def convolve(self, x: Array, taps: Array, rows: Int) -> Array:
        return self._kernel("convolve", _like(x))(x, taps, rows)

    def attend_nearby(self, qkv: Array, by_distance: Array, rows: Int, *, heads: int, cap: float) -> Array:
        kernel = self._kernel("attend_nearby", _floats(len(qkv), by_distance.shape[1]))
        return kernel(qkv, by_distance, rows, heads=np.int32(heads), cap=np.float32(cap))

    def recur(
        self,
        projected: tuple[Array, Array, Array],
        weights: DeltaWeights,
        cache: PagedCache,
        batch: Batch,
        layer: Int,
        layer_in_cache: Int,
        *,
        spec: Recurrence,
        eps: float,
    ) -> tuple[Array, Array]:
        results = _floats(len(projected[0]), spec.value_heads * spec.value_dim), _floats(*cache.pages.shape)
        vectors = weights._replace(convolution=weights.convolution.squeeze(2))
        places = batch.sequences, batch.positions, batch.rows, layer, layer_in_cache
        return self._kernel("recur", results, in_place={7: 1})(
            *projected,
            *vectors,
            *cache,
            *places,
            key_heads=np.int32(spec.key_heads),
            key_size=np.int32(spec.key_dim),
            is_tiled=spec.is_tiled,
            eps=np.float32(eps),
        )

    def edit(self, x: Array, batch: Batch, edits: Edits, layer: Int, rows: Int) -> Array:
        kernel = self._kernel("edit", _floats(*x.shape), in_place={0: 0})
        return kernel(x, batch.sequences, batch.positions, *edits, layer, rows)

    def capture(self, states: Array, x: Array, captures: Captures, layer: Int, rows: Int) -> Array:
        return self._kernel("capture", _floats(*states.shape), in_place={0: 0})(
            states, x, *captures, layer, rows
        )

    def soft_cap(self, logits: Array, rows: Int, *, cap: float) -> Array:
        kernel = self._kernel("soft_cap", _floats(*logits.shape), in_place={0: 0})
        return kernel(logits, rows, cap=np.float32(cap))

    def best_tokens(
        self, x: Array, head: Array, screen: Array | None, allowed: Array, rows: Int, *, count: int
    ) -> tuple[Array, Array]:
        screen, rescored = (head, count) if screen is None else (screen, RESCORED_PANELS)
        kernel = self._kernel(
            "best_tokens", (ShapeDtypeStruct((len(x), count), jnp.int32), _floats(len(x), count))
        )
        return kernel(x, head, screen, allowed, rows, rescored=np.int32(rescored), bf16_dots=self._bf16_dots)
