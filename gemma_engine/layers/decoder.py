"""The Flax decoder of every family. Shapes: T rows of the step, D width, H head size.

Where all layers are alike, one `nn.scan` goes over them. Otherwise they come in a repeating pattern, such as
five with a window and then one without. The scan then goes over the repeats, and within a repeat one loop
goes over each run of equal layers. So each distinct `LayerSpec` is compiled once, however deep the model is.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_engine.kernels.layout import PackedLoras
from gemma_engine.layers.architecture import LAYER_TABLE, Architecture
from gemma_engine.layers.context import DecoderContext, LayerContext, PerLayerInputs
from gemma_engine.layers.encoder import enter_encoder
from gemma_engine.layers.parameters import Storage, declare
from gemma_engine.ops import Batch, Captures, Ops, PagedCache, RowLoras
from gemma_engine.types import LayerSpec, ModelConfig


class Carry(NamedTuple):
    layer: Array  # the next one
    x: Array  # [T, D], the residual stream
    pages: tuple[Array, ...]  # of each cache group
    captured: Array | None = None  # [C, D], the layers' outputs that `Batch.captures` asks for


class Inputs(NamedTuple):
    """What every layer of a step reads."""

    batch: Batch
    page_tables: tuple[Array, ...]  # of each cache group
    rotations: tuple[Array, ...]  # for each distinct spec
    embedded: Array | None = None  # these two for layers that have embeddings of their own
    layer_table: Array | None = None


class DecoderLayer(nn.Module):
    """The layer at `carry.layer`, which has this spec."""

    architecture: Architecture
    ops: Ops
    storage: Storage

    @nn.compact
    def __call__(self, spec: LayerSpec, carry: Carry, inputs: Inputs) -> Carry:
        batch = inputs.batch
        group = list(self.architecture.config.cache_groups).index(spec.cache)
        cache = PagedCache(carry.pages[group], inputs.page_tables[group])
        ctx = self._context(spec, carry.layer, inputs, num_cached_layers=len(cache.pages))

        output, cache = self.architecture.forward(ctx, carry.x, cache)
        x = self.ops.evaluate(output, ctx.output_rows)

        captured = carry.captured
        if batch.edits and batch.captures and captured is not None:
            x = self.ops.edit(x, batch, batch.edits, carry.layer, ctx.output_rows)
            captured = self.ops.capture(captured, x, batch.captures, carry.layer, ctx.output_rows)
        pages = (*carry.pages[:group], cache.pages, *carry.pages[group + 1 :])
        return Carry(carry.layer + 1, x, pages, captured)

    @nn.nowrap
    def _context(
        self, spec: LayerSpec, layer: Array, inputs: Inputs, num_cached_layers: int
    ) -> DecoderContext:
        architecture = self.architecture
        config = architecture.config
        batch = inputs.batch
        arrays = architecture.arrays_of(spec)
        stacks = declare(self, self.storage, arrays.values())
        loras = {
            name: RowLoras(self.get_variable("adapters", array), batch.adapters)
            for name, array in arrays.items()
            if batch.adapters is not None and self.has_variable("adapters", array)
        }
        per_layer_inputs = None
        if inputs.embedded is not None and inputs.layer_table is not None:
            table_rows = batch.tokens * len(config.layers) + layer
            per_layer_inputs = PerLayerInputs(inputs.embedded, inputs.layer_table, table_rows)
        # A layer that shares keys and values reads those of its group's last writer, and caches no row.
        shares = spec.kv == "shared"
        own_in_cache = jnp.asarray(architecture.index_in_cache)[layer]
        return DecoderContext(
            config=config,
            spec=spec,
            ops=self.ops,
            batch=batch,
            rotations=inputs.rotations[config.distinct_specs.index(spec)],
            weights={name: stacks[array] for name, array in arrays.items()},
            loras=loras,
            layer=jnp.asarray(architecture.index_in_stack)[layer],
            layer_in_cache=num_cached_layers - 1 if shares else own_in_cache,
            rows=batch.output_rows if shares else batch.rows,
            output_rows=jnp.where(layer >= config.last_writer, batch.output_rows, batch.rows),
            per_layer_inputs=per_layer_inputs,
        )


class Decoder(nn.Module):
    """Tokens to the input of the output head, as `x`, valid for the first `batch.output_rows`."""

    architecture: Architecture
    ops: Ops
    storage: Storage

    @nn.compact
    def __call__(self, batch: Batch, page_tables: tuple[Array, ...], pages: tuple[Array, ...]) -> Carry:
        config = self.architecture.config
        weights = declare(self, self.storage, outer_names(self.architecture))
        x = self.ops.embed(weights["embedding"], batch.tokens, batch.rows, scale=config.embedding_scale)
        if config.encoder:
            ctx = LayerContext(config=config, ops=self.ops, weights=weights, layer=0, rows=batch.rows)
            x = enter_encoder(ctx, x, batch, config.encoder)
        if soft := batch.soft_tokens:
            # As the captures of a layer 0: each soft row takes the same row of the values.
            places = jnp.stack([jnp.where(soft.is_soft, 0, -1), jnp.arange(len(x))], axis=1)
            x = self.ops.capture(x, soft.values, Captures(places, batch.rows), 0, batch.rows)
        captured = self.ops.empty((len(batch.captures.places), config.width)) if batch.captures else None
        turns = rotations(config, self.ops, batch.positions, batch.rows)
        inputs = Inputs(batch, page_tables, turns)
        if LAYER_TABLE in weights:
            inputs = inputs._replace(embedded=x, layer_table=weights[LAYER_TABLE])
            x = self.ops.copy(x, batch.rows)

        layers = DecoderLayer(self.architecture, self.ops, self.storage, name="layers")
        carry = scan_layers(layers, Carry(jnp.int32(0), x, pages, captured), inputs)
        if config.encoder:
            return carry

        hidden = self.ops.rms_norm(carry.x, weights["final_norm"], 0, eps=config.norm_eps)
        return carry._replace(x=self.ops.evaluate(hidden, batch.output_rows))


def scan_layers(layers: DecoderLayer, carry: Carry, inputs: Inputs) -> Carry:
    config = layers.architecture.config
    specs = config.distinct_specs
    if layers.is_initializing():  # a loop cannot make parameters
        for spec in specs:
            carry = layers(spec, carry, inputs)
        return carry

    def one_layer(layers: DecoderLayer, carry: Carry, _: None) -> tuple[Carry, None]:
        return layers(specs[0], carry, inputs), None

    def one_repeat(layers: DecoderLayer, carry: Carry, ends: Array) -> tuple[Carry, None]:
        for spec, end in zip(specs, ends, strict=True):
            carry = _run_until(layers, spec, end, carry, inputs)
        return carry, None

    scan = partial(nn.scan, variable_broadcast=["params", "adapters"], check_constancy_invariants=False)
    if len(specs) == 1:
        carry, _ = scan(one_layer, length=len(config.layers))(layers, carry, None)
    else:
        carry, _ = scan(one_repeat)(layers, carry, jnp.asarray(run_ends(config)))
    return carry


def _run_until(layers: DecoderLayer, spec: LayerSpec, end: Array, carry: Carry, inputs: Inputs) -> Carry:
    def is_within(_: DecoderLayer, carry: Carry) -> Any:
        return carry.layer < end

    return nn.while_loop(is_within, lambda layers, carry: layers(spec, carry, inputs), layers, carry)


def outer_names(architecture: Architecture) -> list[str]:
    """The parameters that belong to no layer. The output head runs apart, on only the rows that need it."""
    unused = {"head", "embedding"} if architecture.config.target_width else {"head"}
    return [name for name in architecture.outer_weights if name not in unused]


def layer_parameters(architecture: Architecture, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Those of `DecoderLayer`, out of all of a model's arrays."""
    return {name: arrays[name] for name in architecture.stacks if name not in architecture.outer_weights}


def decoder_variables(
    architecture: Architecture, arrays: Mapping[str, Array], loras: Mapping[str, PackedLoras] = {}
) -> dict[str, dict]:
    """A model's flat arrays as the tree that `Decoder.init` gives, and beside it those of any adapters."""
    outer = {name: arrays[name] for name in outer_names(architecture)}
    variables: dict[str, dict] = {"params": {**outer, "layers": layer_parameters(architecture, arrays)}}
    if loras:
        variables["adapters"] = {"layers": dict(loras)}
    return variables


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
