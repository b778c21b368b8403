"""Runs the decoder on what the scheduler chose. Owns the page pools, and compiles only when it is built."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_engine.cache.layout import CacheLayout, pages_for
from gemma_engine.model.buffers import aligned_zeros
from gemma_engine.model.decoder import Decoder, decoder_variables
from gemma_engine.ops import Batch, Ops, Pools
from gemma_engine.scheduler import Chunk
from gemma_engine.spec import EngineOptions, ModelConfig

# The kernels skip padding, so two sizes of step are enough: the small one keeps decoding's buffers compact.
SMALL_STEP = 16


class Runner:
    def __init__(
        self,
        config: ModelConfig,
        weights: dict[str, Array],
        ops: Ops,
        layout: CacheLayout,
        options: EngineOptions,
    ) -> None:
        self._variables = decoder_variables(weights)
        self._pools = Pools(*(jnp.zeros(shape, jnp.float16) for shape in layout.pool_shapes(config)))
        self._page_tables = aligned_zeros((2, options.max_batch, pages_for(layout.context)), np.int32)
        step = jax.jit(Decoder(config, ops).apply, donate_argnums=2)
        self.programs = {
            size: step.lower(self._variables, self._batch([], size), self._pools).compile()
            for size in (min(SMALL_STEP, options.step_tokens), options.step_tokens)
        }

    def run(self, chunks: list[Chunk]) -> np.ndarray:
        """The head's input for each chunk's `read_positions`, in order. A failure loses the cache."""
        rows = sum(len(chunk.tokens) for chunk in chunks)
        size = min(size for size in self.programs if size >= rows)
        batch = self._batch(chunks, size)
        hidden, self._pools = self.programs[size](self._variables, batch, self._pools)
        return np.asarray(hidden)[: batch.read_rows]

    def _batch(self, chunks: list[Chunk], size: int) -> Batch:
        read: list[tuple[int, int, int]] = []
        unread: list[tuple[int, int, int]] = []
        for slot, chunk in enumerate(chunks):
            for table, pages in zip(self._page_tables, chunk.sequence.pages, strict=True):
                table[slot, : len(pages)] = pages
            for position, token in enumerate(chunk.tokens, chunk.start):
                (read if position in chunk.read_positions else unread).append((token, position, slot))
        rows = np.array(read + unread, np.int32).reshape(-1, 3)
        columns = np.zeros((3, size), np.int32)
        columns[:, : len(rows)] = rows.T
        return Batch._make([*columns, self._page_tables, np.int32(len(rows)), np.int32(len(read))])
