"""The served path, scheduler and cache included, on given tokens or on one layer's given input."""

from collections.abc import Iterable
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from gemma_engine.cache.layout import CacheLayout, GroupLayout, pages_for
from gemma_engine.cache.manager import CacheManager
from gemma_engine.core.scheduler import Scheduler
from gemma_engine.core.sequence import Sequence, SequenceGroup
from gemma_engine.diagnosis.oracle import Oracle, Trace
from gemma_engine.execution.runner import ModelRunner
from gemma_engine.kernels.layout import MixedStack
from gemma_engine.layers import Architecture, DecoderContext, PagedCache, Weight
from gemma_engine.layers.architecture import LAYER_TABLE
from gemma_engine.loading.packing.layout import Arrays
from gemma_engine.ops import Int, Lazy
from gemma_engine.ops.native import NativeOps
from gemma_engine.types import EngineOptions, LayerSpec, SequenceId

OPTIONS = EngineOptions(max_batch=4, images=False, audio=False, drafter=False)  # only the decoder is checked


class Harness:
    """An empty cache before a runner that was built with `OPTIONS`."""

    def __init__(
        self, runner: ModelRunner, layout: CacheLayout, step_tokens: int = OPTIONS.step_size
    ) -> None:
        self._runner = runner
        self._scheduler = Scheduler(
            CacheManager(layout, OPTIONS.replace(step_tokens=step_tokens)), OPTIONS.max_batch, step_tokens
        )

    def outputs(
        self,
        tokens: Iterable[int],
        first: int = 0,
        one_by_one: bool = False,
        beside: Iterable[Iterable[int]] = (),
    ) -> np.ndarray:
        """The decoder's output from position `first` on. What comes before may be a prefix hit."""
        tokens = list(tokens)
        ours = Sequence(SequenceId("ours"), tokens[: first + 1] if one_by_one else tokens, first)
        others = [Sequence(SequenceId(f"other {n}"), other, 0) for n, other in enumerate(beside)]
        groups = [SequenceGroup((sequence,)) for sequence in (*others, ours)]
        for group in groups:
            self._scheduler.add(group)
        rows: list[np.ndarray] = []
        while first + len(rows) < len(tokens):
            plan = self._scheduler.schedule()
            owners = [chunk.sequence for chunk in plan for _ in chunk.outputs]
            hidden = self._runner.run(plan).hidden
            rows += [row for row, owner in zip(hidden, owners, strict=True) if owner == ours.id]
            self._scheduler.update(plan, {ours.id.request: tokens[len(ours.tokens) : first + len(rows) + 1]})
        for group in groups:
            self._scheduler.remove(group.id)
        return np.stack(rows)


class _GivenInput(NativeOps):
    def embed(self, table: Array, tokens: Array, rows: Int, *, scale: float) -> Array:
        return table[tokens] * scale

    def rms_norm(self, x: Lazy, gains: Array | None, layer: Int, *, eps: float) -> Lazy:
        is_left_out = gains is not None and not gains.size
        return x if is_left_out else super().rms_norm(x, gains, layer, eps=eps)


def layer_runner(
    oracle: Oracle, arrays: Arrays, variant: str, layer: int, trace: Trace
) -> tuple[ModelRunner, CacheLayout]:
    """A model of that layer alone, whose token i stands for row i of the trace, and which has no final norm.

    A layer that shares keys and values comes after the one that writes them, which has its own input.
    """
    architecture = oracle.architecture
    config = oracle.architecture.config
    spec = config.layers[layer]
    length = len(trace.x)
    inputs = dict([trace.writers[spec.cache]] if spec.kv == "shared" else []) | {layer: trace.x}

    def layer_weights(width: int, spec: LayerSpec) -> dict[str, Weight]:
        return architecture.layer_weights(width, spec) | {"input": Weight({"input": (length, width)})}

    def on_given_input(ctx: DecoderContext, _: Array, cache: PagedCache) -> tuple[Lazy, PagedCache]:
        return architecture.forward(ctx, ctx.weights["input"][0, ctx.batch.tokens], cache)

    alone = Architecture(
        replace(config, embedding_scale=1.0, layers=tuple(config.layers[i] for i in inputs)),
        layer_weights,
        on_given_input,
    )
    own: Arrays = {"embedding": trace.embedded, "final_norm": np.zeros((0, 0), np.float32)}
    for index, x in inputs.items():
        stacks = architecture.arrays_of(config.layers[index])
        for name, array in alone.arrays_of(config.layers[index]).items():
            if name == "input":
                own[array] = x[None]
            else:
                own[array] = _only(arrays[stacks[name]], architecture.index_in_stack[index])
    if spec.per_layer_width:
        rows = np.stack([oracle.layer_embeddings(trace.tokens, index) for index in inputs], axis=1)
        own[LAYER_TABLE] = rows.reshape(-1, spec.per_layer_width)
    pages_each = 3 if spec.recurrence else pages_for(length)  # a state, and two snapshots of it
    layout = CacheLayout(length, (GroupLayout(spec.cache, 1, OPTIONS.max_batch * pages_each),))
    ops = _GivenInput(variant, oracle.bf16_dots)
    return ModelRunner(alone, jax.device_put(own), ops, layout, OPTIONS), layout


def _only(stack: np.ndarray | MixedStack, index: int) -> np.ndarray | MixedStack:
    if isinstance(stack, MixedStack):
        return stack._replace(places=stack.places[index : index + 1])
    return stack[index : index + 1]
