"""What the kernels fuse or put off, spelt out in plain steps, for the ops that have no threads to keep busy.

It serves NumPy's arrays and JAX's alike.
"""

from __future__ import annotations

from typing import Any

from gemma_engine.ops import AttentionWeights, Batch, Int, Linear, PagedCache, Turning
from gemma_engine.types import Activation, LayerSpec


class Unfused:
    """Its heirs supply `linear`, `gated_linear`, `add_bias`, `gate`, `rotate` and `attend`."""

    def evaluate(self, x: Any, rows: Int) -> Any:
        return x

    def copy(self, x: Any, rows: Int) -> Any:
        return x

    def add(self, x: Any, other: Any) -> Any:
        return x + other

    def scale(self, x: Any, factor: float) -> Any:
        return x * factor

    def multiply(self, x: Any, factors: Any, layer: Int) -> Any:
        return x * factors[layer]

    def gated_mlp(
        self: Any, x: Any, gate_up: Linear, down: Linear, layer: Int, rows: Int, *, activation: Activation
    ) -> Any:
        gated = self.gated_linear(x, gate_up.matrices, layer, rows, gate_up.loras, activation=activation)
        return self.linear(gated, down.matrices, layer, rows, down.loras)

    def self_attention(
        self: Any,
        x: Any,
        weights: AttentionWeights,
        turning: Turning,
        cache: PagedCache,
        batch: Batch,
        layers: tuple[Int, Int],
        rows: Int,
        *,
        spec: LayerSpec,
    ) -> tuple[Any, Any]:
        layer, layer_in_cache = layers
        kv_heads, input_rows = (0, rows) if spec.kv == "shared" else (spec.kv_heads, batch.rows)
        qkv = self.linear(x, weights.qkv.matrices, layer, input_rows, weights.qkv.loras)
        if weights.qkv_biases is not None:
            qkv = self.evaluate(self.add_bias(qkv, weights.qkv_biases, layer), input_rows)
        qkv = self.rotate(qkv, turning, layer, input_rows, kv_heads=kv_heads, head_dim=spec.head_dim)
        found, pages = self.attend(qkv, cache, batch, layer_in_cache, rows, spec=spec)
        if weights.gates is not None:
            found = self.gate(weights.gates, found, activation="sigmoid")
        return self.linear(found, weights.output.matrices, layer, rows, weights.output.loras), pages
