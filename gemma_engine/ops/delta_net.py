"""The reference for kernels/recurrence.cc: the rows one at a time, each on its sequence's slot."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gemma_engine.kernels.layout import STATE_TABLE
from gemma_engine.ops import Batch, DeltaWeights
from gemma_engine.types import Recurrence


def delta_net(
    projected: tuple[Array, Array, Array],
    weights: DeltaWeights,
    slots: Array,
    tables: Array,
    batch: Batch,
    spec: Recurrence,
) -> tuple[Array, Array]:
    """Gives [T, value heads, value size], before its norm and gate, and the new slots."""
    mixed, decays, writes = projected
    heads = np.arange(spec.value_heads)
    key_head = heads % spec.key_heads if spec.is_tiled else heads // (spec.value_heads // spec.key_heads)
    decays = jnp.exp(weights.rates * jax.nn.softplus(decays[:, heads] + weights.rate_biases))
    writes = jax.nn.sigmoid(writes[:, heads])

    def unit(flat: Array) -> Array:
        by_head = flat.reshape(spec.key_heads, -1)[key_head]
        return by_head * lax.rsqrt((by_head * by_head).sum(axis=1, keepdims=True) + 1e-6)

    def take_in(slots: Array, row: Array) -> tuple[Array, Array]:
        position = batch.positions[row]
        source, own, length, *snapshots = tables[batch.sequences[row], :STATE_TABLE]
        slot = jnp.where(position > length, own, source)
        state, inputs = jnp.split(
            jnp.where(slot < 0, 0, slots[slot]), [spec.state - spec.taps * spec.channels]
        )
        inputs = inputs.reshape(spec.taps, -1).at[position % spec.taps].set(mixed[row, : spec.channels])
        convolved = (jnp.roll(inputs, -1 - position, axis=0) * weights.convolution[:, 0].T).sum(axis=0)
        query, key, value = jnp.split(
            jax.nn.silu(convolved), np.array([1, 2]) * spec.key_heads * spec.key_dim
        )

        state = state.reshape(spec.value_heads, spec.key_dim, -1)
        faded = state * decays[row, :, None, None]
        change = writes[row, :, None] * (
            value.reshape(len(heads), -1) - jnp.einsum("hk,hkv->hv", unit(key), faded)
        )
        state = faded + unit(key)[..., None] * change[:, None]

        kept = [
            jnp.where(at == position + 1, slot, -1)
            for at, slot in zip(snapshots[::2], snapshots[1::2], strict=True)
        ]
        targets = jnp.where(row < batch.rows, jnp.stack([own, *kept]), -1)
        slots = slots.at[targets].set(jnp.append(state, inputs), mode="drop", wrap_negative_indices=False)
        return slots, jnp.einsum("hk,hkv->hv", unit(query), state) * spec.key_dim**-0.5

    order = jnp.argsort(batch.positions)
    slots, outputs = lax.scan(take_in, slots, order)
    return outputs[jnp.argsort(order)], slots
