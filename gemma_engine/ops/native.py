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
    Batch,
    Captures,
    DeltaWeights,
    Edits,
    Gate,
    Int,
    Matrices,
    PagedCache,
    Routes,
    RowLoras,
)
from gemma_engine.types import Activation, LayerSpec, Recurrence

RESCORED_PANELS = 256  # docs/performance.md gives what this loses


@functools.cache
def _target(variant: str, kernel: str) -> str:
    target = f"gemma_{variant}_{kernel}"
    handler = getattr(kernels.load_library(variant), f"gemma_{kernel}")
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
    return target


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def _or_empty(gains: Array | None) -> Array:
    return jnp.zeros((0, 0), jnp.float32) if gains is None else gains


def _flatten(weights: Matrices) -> tuple[int, Array, list[Array]]:
    """The count of outputs, and the places and stacks that a kernel takes."""
    if isinstance(weights, MixedStack):
        return PANEL_ROWS * sum(part[0].shape[1] for part in weights.parts), weights.places, weights.stacks
    return PANEL_ROWS * weights.shape[1], jnp.zeros((0, 0, 0), jnp.int32), [weights]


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

    def _product(self, kernel: str, results: Any) -> Any:
        return functools.partial(self._kernel(kernel, results), bf16_dots=self._bf16_dots)

    def arithmetic(self, has_bf16: bool) -> str:
        return kernels.arithmetic(self.name, has_bf16 and self._bf16_dots)

    def new_pages(self, shape: tuple[int, ...], dtype: str = "int16") -> Array:
        """They take memory only as they are written."""
        return self._kernel("new_pages", ShapeDtypeStruct(shape, dtype))()

    def embed(self, table: Array, tokens: Array, rows: Int, *, scale: float) -> Array:
        kernel = self._kernel("embed", _floats(len(tokens), table.shape[2] * stored_columns(type_of(table))))
        return kernel(table, tokens, rows, scale=np.float32(scale))

    def linear(
        self, x: Array, weights: Matrices, layer: Int, rows: Int, loras: RowLoras | None = None
    ) -> Array:
        outputs, places, stacks = _flatten(weights)
        kernel = self._product("linear", _floats(len(x), outputs))
        return kernel(x, places, layer, rows, *stacks, *jax.tree.leaves(loras), stacks=np.int32(len(stacks)))

    def gated_linear(
        self,
        x: Array,
        weights: Matrices,
        layer: Int,
        rows: Int,
        loras: RowLoras | None = None,
        *,
        activation: Activation,
    ) -> Array:
        outputs, places, stacks = _flatten(weights)
        kernel = self._product("gated_linear", _floats(len(x), outputs // 2))
        arguments = x, places, layer, rows, *stacks, *jax.tree.leaves(loras)
        return kernel(*arguments, stacks=np.int32(len(stacks)), gelu=activation == "gelu")

    def gate(self, gates: Array, ups: Array, rows: Int, *, activation: Gate) -> Array:
        kind = np.int32(("silu", "gelu", "sigmoid").index(activation))
        return self._kernel("gate", _floats(*gates.shape))(gates, ups, rows, activation=kind)

    def route(
        self, scores: Array, scales: Array, layer: Int, rows: Int, *, chosen: int, scale: float
    ) -> Routes:
        shape = len(scores), chosen
        kernel = self._kernel("route", (ShapeDtypeStruct(shape, jnp.int32), _floats(*shape)))
        return Routes(*kernel(scores, scales, layer, rows, scale=np.float32(scale)))

    def mix_experts(
        self,
        x: Array,
        routes: Routes,
        gate_up: Matrices,
        down: Matrices,
        layer: Int,
        rows: Int,
        *,
        experts: int,
        activation: Activation,
    ) -> Array:
        _, up_places, up_stacks = _flatten(gate_up)
        _, down_places, down_stacks = _flatten(down)
        arguments = x, *routes, up_places, down_places, layer, rows, *up_stacks, *down_stacks
        return self._product("mix_experts", _floats(*x.shape))(
            *arguments,
            first_down_stack=np.int32(len(up_stacks)),
            experts=np.int32(experts),
            gelu=activation == "gelu",
        )

    def rms_norm(self, x: Array, gains: Array, layer: Int, rows: Int, *, eps: float) -> Array:
        return self._kernel("rms_norm", _floats(*x.shape))(x, gains, layer, rows, eps=np.float32(eps))

    def layer_norm(
        self, x: Array, gains: Array, biases: Array, layer: Int, rows: Int, *, eps: float
    ) -> Array:
        return self._kernel("layer_norm", _floats(*x.shape))(
            x, gains, biases, layer, rows, eps=np.float32(eps)
        )

    def add_bias(self, x: Array, biases: Array, layer: Int, rows: Int, *, gelu: bool = False) -> Array:
        return self._kernel("add_bias", _floats(*x.shape), in_place={0: 0})(x, biases, layer, rows, gelu=gelu)

    def add_residual(
        self, x: Array, update: Array, gains: Array | None, layer: Int, rows: Int, *, eps: float
    ) -> Array:
        kernel = self._kernel("add_residual", _floats(*x.shape), in_place={0: 0})
        return kernel(x, update, _or_empty(gains), layer, rows, eps=np.float32(eps))

    def rotations(self, positions: Array, frequencies: Array, rows: Int) -> Array:
        kernel = self._kernel("rotations", _floats(len(positions), 2 * len(frequencies)))
        return kernel(positions, frequencies, rows)

    def rotate(
        self,
        qkv: Array,
        rotations: Array,
        gains: tuple[Array, Array] | None,
        layer: Int,
        rows: Int,
        *,
        kv_heads: int,
        normalises_values: bool,
        eps: float,
        head_dim: int | None = None,
    ) -> Array:
        kernel = self._kernel("rotate", _floats(*qkv.shape), in_place={0: 0})
        both = map(_or_empty, gains or (None, None))
        return kernel(
            qkv,
            rotations,
            *both,
            layer,
            rows,
            kv_heads=np.int32(kv_heads),
            head_size=np.int32(head_dim or rotations.shape[1]),
            normalises_values=normalises_values,
            eps=np.float32(eps),
        )

    def attend(
        self, qkv: Array, cache: PagedCache, batch: Batch, layer: Int, rows: Int, *, spec: LayerSpec
    ) -> tuple[Array, Array]:
        pages = ShapeDtypeStruct(cache.pages.shape, cache.pages.dtype)
        kernel = self._kernel(
            "attend", (_floats(len(qkv), spec.heads * spec.head_dim), pages), in_place={1: 1}
        )
        places = batch.sequences, batch.positions, batch.last_keys(spec), batch.rows
        return kernel(
            qkv,
            *cache,
            *places,
            layer,
            rows,
            window=np.int32(spec.window or 0),
            scale=np.float32(spec.query_scale),
            stores=spec.kv != "shared",
        )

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
        kernel = self._product(
            "best_tokens", (ShapeDtypeStruct((len(x), count), jnp.int32), _floats(len(x), count))
        )
        return kernel(x, head, screen, allowed, rows, rescored=np.int32(rescored))
