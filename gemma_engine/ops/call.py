"""The arguments of a kernel that takes formulas or matrices. kernels/arguments.cc reads them in order."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_engine.kernels.layout import MixedStack
from gemma_engine.ops import Batch, Gate, Int, Lazy, Linear, PagedCache, Turning
from gemma_engine.ops.formula import Formula
from gemma_engine.types import LayerSpec

ACTIVATIONS: tuple[Gate, ...] = ("silu", "gelu", "sigmoid", "exact_gelu", "relu")


def or_empty(stack: Array | None) -> Array:
    return jnp.zeros((0, 0), jnp.float32) if stack is None else stack


class Call:
    def __init__(self, *buffers: Any) -> None:
        self.buffers = list(buffers)
        self.integers: list[int] = []
        self.numbers: list[float] = []

    @property
    def attributes(self) -> dict[str, np.ndarray]:
        """XLA takes no empty array, so each ends with a zero."""
        return {
            "integers": np.array([*self.integers, 0], np.int32),
            "numbers": np.array([*self.numbers, 0], np.float32),
        }

    def add_formula(self, x: Lazy) -> None:
        steps = Formula.of(x).steps
        self.integers.append(len(steps))
        for step in steps:
            self.integers.append(step.kind)
            self.numbers.append(step.number)
            self.buffers += step.buffers

    def add_linear(self, linear: Linear, bf16_dots: bool) -> None:
        matrices, loras = linear
        if isinstance(matrices, MixedStack):
            self.integers += [bf16_dots, len(matrices.stacks)]
            self.buffers += [matrices.places, *matrices.stacks]
        else:
            self.integers += [bf16_dots, 0]
            self.buffers.append(matrices)
        self.integers.append(loras is not None)
        self.buffers += jax.tree.leaves(loras)

    def add_mlp(self, gate_up: Linear, down: Linear, activation: Gate, bf16_dots: bool) -> None:
        self.add_linear(gate_up, bf16_dots)
        self.add_linear(down, bf16_dots)
        self.integers.append(ACTIVATIONS.index(activation))

    def add_turning(self, turning: Turning) -> None:
        self.buffers += [turning.rotations, *map(or_empty, turning.gains or (None, None))]
        self.integers.append(turning.normalises_values)
        self.numbers.append(turning.eps)

    def add_cache(self, cache: PagedCache, batch: Batch, layer: Int, rows: Int, spec: LayerSpec) -> None:
        self.buffers += [*cache, layer, batch.rows, rows]
        self.buffers += [batch.sequences, batch.positions, batch.last_keys(spec)]
        self.integers += [spec.window or 0, spec.kv != "shared"]
        self.numbers.append(spec.query_scale)
