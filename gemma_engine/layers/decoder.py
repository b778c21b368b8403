"""The Flax decoder of every family. Shapes: T rows of the step, D width, H head size.

Layers come in a repeating pattern, such as five with a window and then one without. One `nn.scan` goes over
the repeats, and within a repeat one loop goes over each run of equal layers. So each distinct `LayerSpec` is
compiled once, however deep the model is.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_engine.layers.architecture import Architecture
from gemma_engine.layers.context import LayerContext
from gemma_engine.ops import Batch, Ops, PagedCache
from gemma_engine.types import LayerSpec, ModelConfig


class Carry(NamedTuple):
    layer: Array  # the index of the next one
    x: Array  # [T, D], the residual stream
    pages: tuple[Array, ...]  # of each cache group
    captured: Array | None  # [C, D], the layers' outputs that `Batch.captures` asks for


class Inputs(NamedTuple):
    """What every layer of a step reads."""

    batch: Batch
    page_tables: tuple[Array, ...]  # of each cache group
    rotations: tuple[Array, ...]  # for each distinct spec


class DecoderLayer(nn.Module):
    """The layer at `carry.layer`, which has this spec. Its parameters are the stacks of all layers."""

    architecture: Architecture
    ops: Ops

    def __call__(self, spec: LayerSpec, carry: Carry, inputs: Inputs) -> Carry:
        architecture, config, ops = self.architecture, self.architecture.config, self.ops
        (index, x, pages, captured), batch = carry, inputs.batch
        group = list(config.cache_groups).index(spec.cache)
        layer = LayerContext(
            config=config,
            spec=spec,
            ops=ops,
            batch=batch,
            rotations=inputs.rotations[distinct_specs(config).index(spec)],
            weights={
                name: self.get_variable("params", array)
                for name, array in architecture.arrays_of(spec).items()
            },
            index=jnp.asarray(architecture.index_in_stack)[index],
            cache=PagedCache(pages[group], inputs.page_tables[group]),
            index_in_cache=jnp.asarray(architecture.index_in_cache)[index],
            rows=batch.rows,
            output_rows=jnp.where(index == len(config.layers) - 1, batch.output_rows, batch.rows),
        )
        x = architecture.layer(layer, x)
        if batch.edits and batch.captures and captured is not None:
            x = ops.edit(x, batch, batch.edits, index, layer.rows)
            captured = ops.capture(captured, x, batch.captures, index, layer.rows)
        return Carry(index + 1, x, (*pages[:group], layer.cache.pages, *pages[group + 1 :]), captured)


class Repeat(nn.Module):
    """One repeat of the pattern: a run of layers of each distinct spec, any of which may be empty."""

    architecture: Architecture
    ops: Ops

    @nn.compact
    def __call__(self, carry: Carry, ends: Array, inputs: Inputs) -> tuple[Carry, None]:
        layer = DecoderLayer(self.architecture, self.ops, name="layer")

        def run(spec: LayerSpec, end: Array, carry: Carry) -> Carry:
            def is_within(_: DecoderLayer, carry: Carry) -> Any:
                return carry.layer < end

            return nn.while_loop(is_within, lambda layer, carry: layer(spec, carry, inputs), layer, carry)

        for spec, end in zip(distinct_specs(self.architecture.config), ends, strict=True):
            carry = run(spec, end, carry)
        return carry, None


class Decoder(nn.Module):
    """Tokens to the input of the output head, as `x`, valid for the first `batch.output_rows`."""

    architecture: Architecture
    ops: Ops

    @nn.compact
    def __call__(self, batch: Batch, page_tables: tuple[Array, ...], pages: tuple[Array, ...]) -> Carry:
        config, ops, weights = self.architecture.config, self.ops, self.variables["params"]
        x = ops.embed(weights["embedding"], batch.tokens, batch.rows, scale=config.embedding_scale)
        captured = jnp.zeros((len(batch.captures.places), config.width)) if batch.captures else None
        inputs = Inputs(batch, page_tables, rotations(config, ops, batch))

        repeats = nn.scan(
            Repeat,
            variable_broadcast="params",
            in_axes=(0, nn.broadcast),
            check_constancy_invariants=False,
        )(self.architecture, ops, name="repeats")
        carry, _ = repeats(Carry(jnp.int32(0), x, pages, captured), jnp.asarray(run_ends(config)), inputs)

        x = ops.rms_norm(carry.x, weights["final_norm"], 0, batch.output_rows, eps=config.norm_eps)
        return carry._replace(x=x)


def layer_parameters(architecture: Architecture, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Those of `DecoderLayer`, out of all of a model's arrays."""
    specs = distinct_specs(architecture.config)
    return {array: arrays[array] for spec in specs for array in architecture.arrays_of(spec).values()}


def decoder_variables(architecture: Architecture, arrays: Mapping[str, Array]) -> dict[str, dict]:
    """A model's flat arrays, as the tree that `Decoder.apply` takes."""
    own = {name: arrays[name] for name in ("embedding", "final_norm")}
    return {"params": {**own, "repeats": {"layer": layer_parameters(architecture, arrays)}}}


def distinct_specs(config: ModelConfig) -> list[LayerSpec]:
    return list(dict.fromkeys(config.layers))


def run_ends(config: ModelConfig) -> list[list[int]]:
    """[repeats, distinct specs]: the layer before which each run stops."""
    repeats: list[list[int]] = []
    index = 0
    while index < len(config.layers):
        repeats.append([])
        for spec in distinct_specs(config):
            while config.layers[index : index + 1] == (spec,):
                index += 1
            repeats[-1].append(index)
    return repeats


def rotations(config: ModelConfig, ops: Ops, batch: Batch) -> tuple[Array, ...]:
    frequencies = map(rope_frequencies, distinct_specs(config))
    return tuple(ops.rotations(batch.positions, each, batch.rows) for each in frequencies)


def rope_frequencies(spec: LayerSpec) -> Array:
    """[H / 2]"""
    exponents = np.arange(0, spec.head_dim, 2) / spec.head_dim
    return jnp.asarray((spec.rope.base**-exponents / spec.rope.divisors).astype(np.float32))
