"""The Flax module of a drafter that has no cache, but reads the state, keys and values of its target."""

from dataclasses import replace

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gemma_engine.layers.architecture import Architecture
from gemma_engine.layers.decoder import Carry, DecoderLayer, Inputs, outer_names, rotations, scan_layers
from gemma_engine.layers.parameters import Storage, declare
from gemma_engine.ops import Batch, Ops
from gemma_engine.types import LayerSpec, ModelConfig


class AssistantStep(nn.Module):
    """One guess for each row. A row's position stays that of its sequence's newest known token."""

    architecture: Architecture
    target: ModelConfig
    ops: Ops
    storage: Storage

    @nn.compact
    def __call__(
        self,
        batch: Batch,
        states: Array,
        token_table: Array,
        page_tables: tuple[Array, ...],
        pages: tuple[Array, ...],
    ) -> tuple[Array, Array, tuple[Array, ...]]:
        """The last three are the target's. Gives the head's input, the next states, and the same pages."""
        config = self.architecture.config
        ops = self.ops
        rows = batch.rows
        weights = declare(self, self.storage, outer_names(self.architecture))
        embedded = ops.embed(token_table, batch.tokens, rows, scale=self.target.embedding_scale)
        x = ops.linear(ops.join(embedded, states), weights["from_target"], 0, rows)

        # The newest token has no keys yet, so a row sees what the one before it saw, less the oldest.
        narrowed = replace(
            self.architecture, config=replace(config, layers=tuple(map(_narrowed, config.layers)))
        )
        groups = [list(self.target.cache_groups).index(spec) for spec in config.cache_groups]
        inputs = Inputs(
            batch._replace(positions=batch.positions - 1),
            tuple(page_tables[group] for group in groups),
            rotations(config, ops, batch.positions, rows),
        )
        carry = Carry(jnp.int32(0), x, tuple(pages[group] for group in groups))
        carry = scan_layers(DecoderLayer(narrowed, ops, self.storage, name="layers"), carry, inputs)

        hidden = ops.evaluate(ops.rms_norm(carry.x, weights["final_norm"], 0, eps=config.norm_eps), rows)
        returned = dict(enumerate(pages)) | dict(zip(groups, carry.pages, strict=True))
        return hidden, ops.linear(hidden, weights["to_target"], 0, rows), tuple(returned.values())


def _narrowed(spec: LayerSpec) -> LayerSpec:
    return replace(spec, window=spec.window - 1) if spec.window else spec
