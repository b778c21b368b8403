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

from gemma_engine.kernels.layout import Updates
from gemma_engine.layers.architecture import LAYER_TABLE, Architecture
from gemma_engine.layers.context import LayerContext, TokenInputs
from gemma_engine.ops import Batch, LowRank, Ops, PagedCache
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
    embedded: Array | None = None  # these two for layers that have embeddings of their own
    layer_table: Array | None = None


class DecoderLayer(nn.Module):
    """The layer at `carry.layer`, which has this spec. Its parameters are the stacks of all layers."""

    architecture: Architecture
    ops: Ops

    def __call__(self, spec: LayerSpec, carry: Carry, inputs: Inputs) -> Carry:
        architecture, config, ops = self.architecture, self.architecture.config, self.ops
        (index, x, pages, captured), batch = carry, inputs.batch
        group = list(config.cache_groups).index(spec.cache)
        in_cache, tokens = jnp.asarray(architecture.index_in_cache)[index], None
        if inputs.embedded is not None and inputs.layer_table is not None:
            tokens = TokenInputs(
                inputs.embedded, inputs.layer_table, batch.tokens * len(config.layers) + index
            )
        arrays = architecture.arrays_of(spec).items()
        layer = LayerContext(
            config=config,
            spec=spec,
            ops=ops,
            batch=batch,
            rotations=inputs.rotations[config.distinct_specs.index(spec)],
            weights={name: self.get_variable("params", array) for name, array in arrays},
            index=jnp.asarray(architecture.index_in_stack)[index],
            cache=PagedCache(pages[group], inputs.page_tables[group]),
            index_in_cache=len(pages[group]) - 1 if spec.kv == "shared" else in_cache,
            rows=batch.output_rows if spec.kv == "shared" else batch.rows,
            output_rows=jnp.where(index >= config.last_writer, batch.output_rows, batch.rows),
            tokens=tokens,
            low_ranks={
                name: LowRank(self.get_variable("adapters", array), batch.adapters)
                for name, array in arrays
                if batch.adapters is not None and self.has_variable("adapters", array)
            },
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

        for spec, end in zip(self.architecture.config.distinct_specs, ends, strict=True):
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
        if soft := batch.soft_tokens:
            x = jnp.where(soft.is_soft[:, None], soft.values, x)
        captured = jnp.zeros((len(batch.captures.places), config.width)) if batch.captures else None
        turns = rotations(config, ops, batch.positions, batch.rows)
        inputs = Inputs(batch, page_tables, turns, x, weights.get(LAYER_TABLE))
        carry = scan_layers(self.architecture, ops, Carry(jnp.int32(0), x, pages, captured), inputs)
        x = ops.rms_norm(carry.x, weights["final_norm"], 0, batch.output_rows, eps=config.norm_eps)
        return carry._replace(x=x)


def scan_layers(architecture: Architecture, ops: Ops, carry: Carry, inputs: Inputs) -> Carry:
    """Call it in a compact method of a module that is applied to `decoder_variables`."""
    repeats = nn.scan(
        Repeat,
        variable_broadcast=["params", "adapters"],
        in_axes=(0, nn.broadcast),
        check_constancy_invariants=False,
    )(architecture, ops, name="repeats")
    return repeats(carry, jnp.asarray(run_ends(architecture.config)), inputs)[0]


def layer_parameters(architecture: Architecture, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Those of `DecoderLayer`, out of all of a model's arrays."""
    specs = architecture.config.distinct_specs
    return {array: arrays[array] for spec in specs for array in architecture.arrays_of(spec).values()}


def decoder_variables(
    architecture: Architecture, arrays: Mapping[str, Array], updates: Mapping[str, Updates] = {}
) -> dict[str, dict]:
    """A model's flat arrays, and its adapters' updates of them, as the tree that `Decoder.apply` takes."""
    own = {name: arrays[name] for name in architecture.outer_weights if name != "head"}
    return {
        "params": {**own, "repeats": {"layer": layer_parameters(architecture, arrays)}},
        "adapters": {"repeats": {"layer": dict(updates)}},
    }


def run_ends(config: ModelConfig) -> list[list[int]]:
    """[repeats, distinct specs]: the layer before which each run stops."""
    repeats: list[list[int]] = []
    index = 0
    while index < len(config.layers):
        repeats.append([])
        for spec in config.distinct_specs:
            while config.layers[index : index + 1] == (spec,):
                index += 1
            repeats[-1].append(index)
    return repeats


def rotations(config: ModelConfig, ops: Ops, positions: Array, rows: Array) -> tuple[Array, ...]:
    frequencies = map(rope_frequencies, config.distinct_specs)
    return tuple(ops.rotations(positions, each, rows) for each in frequencies)


def rope_frequencies(spec: LayerSpec) -> Array:
    """[H / 2]"""
    width = spec.rope.width or spec.head_dim
    exponents = np.arange(0, width, 2) / width
    return jnp.asarray((spec.rope.base**-exponents / spec.rope.divisors).astype(np.float32))
