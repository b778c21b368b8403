"""The Flax module of a drafter that has no cache, but reads the state, keys and values of its target."""

from dataclasses import replace

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gemma_engine.layers.architecture import Architecture
from gemma_engine.layers.decoder import Carry, Inputs, rotations, scan_layers
from gemma_engine.ops import Batch, Ops
from gemma_engine.types import ModelConfig


class AssistantStep(nn.Module):
    """One guess for each row. A row's position stays that of its sequence's newest known token."""

    architecture: Architecture
    target: ModelConfig
    ops: Ops

    @nn.compact
    def __call__(
        self,
        batch: Batch,
        states: Array,
        embedding: Array,
        page_tables: tuple[Array, ...],
        pages: tuple[Array, ...],
    ) -> tuple[Array, Array, tuple[Array, ...]]:
        """The last three are the target's. Gives the head's input, the next states, and the same pages."""
        config, ops, weights, rows = self.architecture.config, self.ops, self.variables["params"], batch.rows
        embedded = ops.embed(embedding, batch.tokens, rows, scale=self.target.embedding_scale)
        x = ops.linear(jnp.concatenate([embedded, states], axis=1), weights["from_target"], 0, rows)

        # The newest token has no keys yet, so a row sees what the one before it saw, less the oldest.
        layers = tuple(replace(spec, window=max(0, spec.window - 1)) for spec in config.layers)
        narrowed = replace(self.architecture, config=replace(config, layers=layers))
        groups = [list(self.target.cache_groups).index(spec) for spec in config.cache_groups]
        inputs = Inputs(
            batch._replace(positions=batch.positions - 1),
            tuple(page_tables[group] for group in groups),
            rotations(config, ops, batch.positions, rows),
        )
        carry = Carry(jnp.int32(0), x, tuple(pages[group] for group in groups), None)
        carry = scan_layers(narrowed, ops, carry, inputs)

        hidden = ops.rms_norm(carry.x, weights["final_norm"], 0, rows, eps=config.norm_eps)
        returned = dict(enumerate(pages)) | dict(zip(groups, carry.pages, strict=True))
        return hidden, ops.linear(hidden, weights["to_target"], 0, rows), tuple(returned.values())
