"""`Ops` in plain jax.numpy and float32: slow, differentiable, and the yardstick for the kernels."""

import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gemma_engine.kernels.layout import PAGE_TOKENS, SCALE_SHORTS, MixedStack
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
    Turning,
)
from gemma_engine.ops.delta_net import delta_net
from gemma_engine.ops.unfused import Unfused
from gemma_engine.ops.unpacking import unpack
from gemma_engine.types import Activation, LayerSpec, Recurrence

_PANELS_AT_ONCE = 1024  # bounds the float32 copy of a large matrix
_KEYS_AT_ONCE = 128


def _normalise(x: Array, gains: Array | None, layer: Int, eps: float) -> Array:
    return x if gains is None else _unit_rms(x, eps) * gains[layer]


def _unit_rms(x: Array, eps: float) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def _by_expert(weights: Matrices, experts: int) -> Matrices:
    """The same panels as a stack of single experts, indexed by layer * experts + expert."""
    stacks = weights.parts if isinstance(weights, MixedStack) else weights
    split = jax.tree.map(lambda stack: stack.reshape(len(stack) * experts, -1, *stack.shape[2:]), stacks)
    if not isinstance(weights, MixedStack):
        return split
    which, index = jnp.unstack(jnp.repeat(weights.places, experts, axis=0), axis=-1)
    expert = jnp.arange(len(index))[:, None] % experts
    return MixedStack(split, jnp.stack([which, index * experts + expert], axis=-1))


def _add_loras(product: Array, x: Array, loras: RowLoras, layer: Int) -> Array:
    down, up, terms, scales, starts = loras.packed
    panels = jnp.arange(product.shape[1] // 16)

    def add_term(term: Array, product: Array) -> Array:
        adapter, first, count, first_up = terms[term]
        update = jnp.einsum(
            "tk,pkr->tpr", x @ down[term] * scales[term], up[first_up + panels - first]
        ).reshape(product.shape)
        is_updated = jnp.repeat((first <= panels) & (panels < first + count), 16)
        return jnp.where((loras.adapters == adapter)[:, None] & is_updated, product + update, product)

    return lax.fori_loop(starts[layer], starts[layer + 1], add_term, product)


def _earlier_rows(x: Array, count: int) -> Array:
    """[T, count, ...]: by their distance from each row. Zeros come before the first."""
    padded = jnp.concatenate([jnp.zeros_like(x, shape=(count, *x.shape[1:])), x])
    return padded[count + jnp.arange(len(x))[:, None] - jnp.arange(count)]


def _to_shorts(heads: Array) -> Array:
    """16-bit integers, and then the bits of their scale."""
    scales = jnp.abs(heads).max(axis=-1) / jnp.iinfo(jnp.int16).max
    shorts = jnp.rint(heads / scales[..., None].clip(1e-30)).astype(jnp.int16)
    return jnp.concatenate([shorts, lax.bitcast_convert_type(scales, jnp.int16)], axis=-1)


def _from_shorts(cached: Array) -> Array:
    scales = lax.bitcast_convert_type(cached[..., -SCALE_SHORTS:], jnp.float32)
    return cached[..., :-SCALE_SHORTS] * scales[..., None]


class ReferenceOps(Unfused):
    name = "reference"

    def progress(self) -> int:
        return int(time.process_time() / 5)  # XLA gives no sign of life but the CPU time that it uses

    @property
    def precise(self) -> "ReferenceOps":
        return self

    def arithmetic(self, has_bf16: bool) -> str:
        return self.name

    def new_pages(self, shape: tuple[int, ...], dtype: str = "int16") -> Array:
        return jnp.zeros(shape, dtype)

    def empty(self, shape: tuple[int, ...]) -> Array:
        return jnp.zeros(shape)

    def embed(self, table: Array, tokens: Array, rows: Int, *, scale: float) -> Array:
        return unpack(table[0, tokens // 16])[jnp.arange(len(tokens)), tokens % 16] * scale

    def linear(
        self, x: Any, weights: Matrices, layer: Int, rows: Int, loras: RowLoras | None = None
    ) -> Array:
        if loras:
            return _add_loras(self.linear(x, weights, layer, rows), x, loras, layer)
        if isinstance(weights, MixedStack):
            outputs = []
            first = 0
            for stacks, (which, index) in zip(weights.parts, weights.places[layer], strict=True):
                products = [partial(self.linear, x, stack) for stack in stacks]
                outputs.append(lax.switch(which - first, products, index, rows))
                first += len(stacks)
            return jnp.concatenate(outputs, axis=1)
        by_panel = lax.map(lambda panel: unpack(panel) @ x.T, weights[layer], batch_size=_PANELS_AT_ONCE)
        return by_panel.reshape(-1, len(x)).T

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
        both = self.linear(x, weights, layer, rows)
        turn = both.shape[1] // 2 if isinstance(weights, MixedStack) else 16
        both = both.reshape(len(x), -1, 2, turn).swapaxes(1, 2).reshape(both.shape)
        gate, up = jnp.split(_add_loras(both, x, loras, layer) if loras else both, 2, axis=1)
        return self.gate(gate, up, activation=activation)

    def gate(self, gates: Any, ups: Any, *, activation: Gate) -> Array:
        return self.activate(gates, activation) * ups

    def activate(self, x: Any, activation: Gate) -> Array:
        if activation == "exact_gelu":
            return jax.nn.gelu(x, approximate=False)
        return getattr(jax.nn, activation)(x)

    def route(
        self, scores: Array, scales: Array, layer: Int, rows: Int, *, chosen: int, scale: float
    ) -> Routes:
        best, experts = lax.top_k(scores[:, : scales.shape[1]] * scale, chosen)
        return Routes(experts, jax.nn.softmax(best) * scales[layer, experts])

    def mix_experts(
        self,
        x: Any,
        routes: Routes,
        gate_up: Matrices,
        down: Matrices,
        layer: Int,
        rows: Int,
        *,
        experts: int,
        activation: Activation,
    ) -> Array:
        gate_up = _by_expert(gate_up, experts)
        down = _by_expert(down, experts)

        @jax.checkpoint  # or a backward pass would keep every expert unpacked
        def add_expert(total: Array, expert: Array) -> tuple[Array, None]:
            index = layer * experts + expert
            is_chosen = routes.chosen == expert
            gated = self.gated_linear(x, gate_up, index, rows, activation=activation)
            share = jnp.sum(routes.shares, axis=1, where=is_chosen, keepdims=True)
            return total + share * self.linear(gated, down, index, rows), None

        return lax.scan(add_expert, jnp.zeros_like(x), jnp.arange(experts))[0]

    def join(self, x: Any, other: Any) -> Array:
        return jnp.concatenate([x, other], axis=1)

    def clip(self, x: Any, lowest: Array, highest: Array, layer: Int) -> Array:
        return x.clip(lowest[layer], highest[layer])

    def rms_norm(self, x: Any, gains: Array | None, layer: Int, *, eps: float) -> Array:
        return _unit_rms(x, eps) if gains is None else _normalise(x, gains, layer, eps)

    def layer_norm(self, x: Any, gains: Array, biases: Array, layer: Int, *, eps: float) -> Array:
        return _normalise(x - x.mean(axis=-1, keepdims=True), gains, layer, eps) + biases[layer]

    def add_bias(self, x: Any, biases: Array, layer: Int) -> Array:
        return x + biases[layer]

    def rotations(self, positions: Array, frequencies: Array, rows: Int) -> Array:
        angles = positions[:, None] * frequencies
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)

    def rotate(
        self, qkv: Array, turning: Turning, layer: Int, rows: Int, *, kv_heads: int, head_dim: int
    ) -> Array:
        rotations, gains, normalises_values, eps = turning
        width = rotations.shape[-1]
        cos, sin = jnp.split(rotations[:, None], 2, axis=-1)

        def turn(heads: Array, gains: Array | None) -> Array:
            first, second, still = jnp.split(
                _normalise(heads, gains, layer, eps), [width // 2, width], axis=-1
            )
            return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, still], axis=-1)

        queries, keys, values = split_heads(qkv, kv_heads, head_dim)
        query_gains, key_gains = gains or (None, None)
        values = _unit_rms(values, eps) if normalises_values else values
        turned = turn(queries, query_gains), turn(keys, key_gains), values
        return jnp.concatenate(turned, axis=1).reshape(qkv.shape)

    def attend(
        self, qkv: Array, cache: PagedCache, batch: Batch, layer: Int, rows: Int, *, spec: LayerSpec
    ) -> tuple[Array, Array]:
        queries, keys, values = split_heads(qkv, 0 if spec.kv == "shared" else spec.kv_heads, spec.head_dim)
        queries = queries.reshape(len(qkv), spec.kv_heads, -1, spec.head_dim) * spec.query_scale
        real = jnp.arange(len(qkv)) < batch.rows

        def pages_at(positions: Array) -> Array:
            return cache.page_tables[batch.sequences[:, None], positions // PAGE_TOKENS]

        pages = cache.pages
        if spec.kv != "shared":
            written = jnp.where(real, pages_at(batch.positions[:, None])[:, 0], pages.shape[1])
            entries = _to_shorts(jnp.stack([keys, values], axis=2))
            pages = pages.at[layer, written, :, :, batch.positions % PAGE_TOKENS].set(entries, mode="drop")

        # The context may be far too long to gather at once, so the softmax is accumulated over runs of keys.
        def add_keys(state: tuple[Array, Array, Array], first: Array) -> tuple[Array, Array, Array]:
            peak, total, weighted = state
            key_positions = first + jnp.arange(_KEYS_AT_ONCE)[None]
            distance = batch.positions[:, None] - key_positions
            is_ahead = (distance < 0) & (key_positions <= batch.last_keys(spec)[:, None])
            visible = real[:, None] & (is_visible(distance, spec.window) | is_ahead)
            cached = pages[layer, pages_at(key_positions), :, :, key_positions % PAGE_TOKENS]
            entries = jnp.where(visible[..., None, None, None], _from_shorts(cached), 0)
            keys, values = jnp.unstack(entries, axis=3)
            scores = jnp.where(visible[:, None, None], jnp.einsum("tkgh,tskh->tkgs", queries, keys), -1e30)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            fade = jnp.exp(peak - new_peak)
            weights = jnp.exp(scores - new_peak)
            total = total * fade + weights.sum(axis=-1, keepdims=True)
            return new_peak, total, weighted * fade + jnp.einsum("tkgs,tskh->tkgh", weights, values)

        last_position = jnp.max(jnp.where(real, batch.last_keys(spec), 0))
        column = jnp.zeros((*queries.shape[:-1], 1))
        (_, total, weighted), _ = lax.scan(
            lambda state, first: (
                lax.cond(first <= last_position, add_keys, lambda s, _: s, state, first),
                None,
            ),
            (column - 1e30, column, jnp.zeros_like(queries)),
            jnp.arange(0, cache.page_tables.shape[-1] * PAGE_TOKENS, _KEYS_AT_ONCE),
        )
        return (weighted / total).reshape(len(qkv), -1), pages

    def log_mel(self, frames: Array, filters: Array, rows: Int, *, floor: float) -> Array:
        return jnp.log(floor + jnp.abs(jnp.fft.rfft(frames)) @ filters)

    def convolve(self, x: Array, taps: Array, rows: Int) -> Array:
        return jnp.einsum("tsd,sd->td", _earlier_rows(x, len(taps)), taps[::-1])

    def attend_nearby(self, qkv: Array, by_distance: Array, rows: Int, *, heads: int, cap: float) -> Array:
        window = len(by_distance)
        queries, keys, values = jnp.unstack(qkv.reshape(len(qkv), 3, heads, -1), axis=1)
        keys = _earlier_rows(keys, window) + by_distance.reshape(window, heads, -1)
        scores = self.soft_cap(jnp.einsum("tnh,tsnh->tns", queries, keys), rows, cap=cap)
        exists = jnp.arange(window) <= jnp.arange(len(qkv))[:, None, None]
        weights = jax.nn.softmax(scores, where=exists)
        return jnp.einsum("tns,tsnh->tnh", weights, _earlier_rows(values, window)).reshape(len(qkv), -1)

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
        own = DeltaWeights(*(stack[layer] for stack in weights))
        outputs, slots = delta_net(
            projected, own, cache.pages[layer_in_cache], cache.page_tables, batch, spec
        )
        gates = jax.nn.silu(projected[0][:, spec.channels :])
        gated = (_unit_rms(outputs, eps) * own.gains).reshape(gates.shape) * gates
        return gated, cache.pages.at[layer_in_cache].set(slots)

    def edit(self, x: Array, batch: Batch, edits: Edits, layer: Int, rows: Int) -> Array:
        def apply(index: Array, x: Array) -> Array:
            edited, sequence, steers, position = edits.places[index]
            u, w = edits.vectors[index]
            amounts = jnp.where(steers, jnp.linalg.norm(x, axis=1) * (batch.positions > 0), x @ u)
            chosen = (
                (edited == layer)
                & (batch.sequences == sequence)
                & ((position < 0) | (batch.positions == position))
            )
            return jnp.where(chosen[:, None], x + amounts[:, None] * w, x)

        return lax.fori_loop(0, edits.real, apply, x)

    def capture(self, states: Array, x: Array, captures: Captures, layer: Int, rows: Int) -> Array:
        layers, sources = captures.places.T
        return jnp.where((layers == layer)[:, None], x[sources], states)

    def soft_cap(self, logits: Array, rows: Int, *, cap: float) -> Array:
        return jnp.where(logits == -jnp.inf, logits, cap * jnp.tanh(logits / cap))

    def best_tokens(
        self, x: Array, head: Array, screen: Array | None, allowed: Array, rows: Int, *, count: int
    ) -> tuple[Array, Array]:
        bits = (allowed[..., None] >> jnp.arange(16) & 1).reshape(len(x), -1)
        logits, tokens = lax.top_k(jnp.where(bits, self.linear(x, head, 0, rows), -jnp.inf), count)
        return tokens, logits


def split_heads(qkv: Array, kv_heads: int, head_dim: int) -> list[Array]:
    heads = qkv.reshape(len(qkv), -1, head_dim)
    return jnp.split(heads, [heads.shape[1] - 2 * kv_heads, heads.shape[1] - kv_heads], axis=1)


def is_visible(distance: Array, window: int | None) -> Array:
    return (distance >= 0) & (distance < window) if window else distance >= 0
