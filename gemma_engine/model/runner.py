"""Runs the decoder on what the scheduler chose. Owns the page pools, and compiles only when it is built."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_engine.cache.layout import CacheLayout, pages_for
from gemma_engine.model.decoder import Decoder, decoder_variables
from gemma_engine.model.programs import aligned_zeros, compile_for
from gemma_engine.ops import Batch, Cells, Edits, Ops, Pools
from gemma_engine.scheduler import Chunk
from gemma_engine.spec import MAX_INTERVENTIONS, EngineOptions, ModelConfig

# The kernels skip padding, so two sizes of step are enough: the small one keeps decoding's buffers compact.
SMALL_STEP = 16


class _Kind(NamedTuple):
    size: int
    probes: bool  # whether it can edit and record


class Output(NamedTuple):
    hidden: np.ndarray  # the head's input at each chunk's `read_positions`, in order
    states: np.ndarray  # and at its `watched_positions`, the output of each watched layer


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
        if options.introspection:  # memory that is never written takes none
            edits = min(options.max_batch, options.step_tokens) * MAX_INTERVENTIONS * config.layers
            self._edit_places = aligned_zeros((edits, 3), np.int32)
            self._edit_vectors = aligned_zeros((edits, 2, config.width), np.float32)
            self._cell_places = aligned_zeros((options.step_tokens + config.layers, 2), np.int32)
        step = Decoder(config, ops).apply
        small, can_probe = min(SMALL_STEP, options.step_tokens), options.introspection
        # Even empty, the tables of edits and cells would cost a small model's decoding 2%.
        kinds = {_Kind(small, False), _Kind(small, can_probe), _Kind(options.step_tokens, can_probe)}
        self.programs = {
            kind: compile_for(step, self._variables, self._batch([], kind), self._pools, donate=2)
            for kind in kinds
        }

    def run(self, chunks: list[Chunk]) -> Output:
        """A failure loses the cache."""
        rows = sum(len(chunk.tokens) for chunk in chunks)
        probes = any(chunk.sequence.edits or chunk.watched_positions for chunk in chunks)
        kind = min(kind for kind in self.programs if kind.size >= rows and kind.probes >= probes)
        batch = self._batch(chunks, kind)
        hidden, self._pools, recorded = self.programs[kind](self._variables, batch, self._pools)
        states = np.asarray(recorded)[: batch.cells.real] if batch.cells else np.empty(0)
        return Output(np.asarray(hidden)[: batch.read_rows], states)

    def _batch(self, chunks: list[Chunk], kind: _Kind) -> Batch:
        read: list[tuple[int, int, int]] = []
        unread: list[tuple[int, int, int]] = []
        for slot, chunk in enumerate(chunks):
            for table, pages in zip(self._page_tables, chunk.sequence.pages, strict=True):
                table[slot, : len(pages)] = pages
            for position, token in enumerate(chunk.tokens, chunk.start):
                (read if position in chunk.read_positions else unread).append((token, position, slot))
        rows = np.array(read + unread, np.int32).reshape(-1, 3)
        columns = np.zeros((3, kind.size), np.int32)
        columns[:, : len(rows)] = rows.T
        probes = (self._edits(chunks), self._cells(chunks)) if kind.probes else (None, None)
        return Batch._make([*columns, self._page_tables, np.int32(len(rows)), np.int32(len(read)), *probes])

    def _edits(self, chunks: list[Chunk]) -> Edits:
        edits = [(slot, edit) for slot, chunk in enumerate(chunks) for edit in chunk.sequence.edits]
        for index, (slot, (layer, u, w)) in enumerate(edits):
            self._edit_places[index] = layer, slot, u is None
            self._edit_vectors[index] = w if u is None else u, w
        return Edits._make([self._edit_places, self._edit_vectors, np.int32(len(edits))])

    def _cells(self, chunks: list[Chunk]) -> Cells:
        """The rows that are read come first in a batch, and a chunk's watched rows are the last of those."""
        cells, end = [], 0
        for chunk in chunks:
            end += len(chunk.read_positions)
            rows = range(end - len(chunk.watched_positions), end)
            cells += [(layer, row) for row in rows for layer in chunk.sequence.watched_layers]
        self._cell_places[: len(cells)] = np.reshape(cells, (-1, 2))
        return Cells._make([self._cell_places, np.int32(len(cells))])
