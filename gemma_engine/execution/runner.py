"""Runs the decoder on a step's plan. Owns the cache's pages, and compiles only when it is built."""

from collections.abc import Mapping
from dataclasses import replace
from operator import ge
from typing import NamedTuple

import numpy as np
from jax import Array

from gemma_engine.cache.layout import CacheLayout, pages_for
from gemma_engine.execution.hooks import Hooks, HookTables
from gemma_engine.execution.programs import aligned_zeros, compile_for
from gemma_engine.kernels.layout import STATE_TABLE, Updates
from gemma_engine.layers import Architecture
from gemma_engine.layers.decoder import Decoder, decoder_variables
from gemma_engine.ops import Batch, Ops, SoftTokens
from gemma_engine.types import EngineOptions, SequenceId, StepPlan, TowerConfig

# The kernels skip padding, so two sizes are enough for text: the small one keeps decoding's buffers compact.
SMALL_STEP = 16


class _Bucket(NamedTuple):
    """The steps that one compiled program can run."""

    rows: int
    has_hooks: bool
    has_images: bool = False


class StepOutput(NamedTuple):
    hidden: np.ndarray  # the head's input at each chunk's `outputs`, in order
    captured: np.ndarray  # by chunk, then position, then layer


class ModelRunner:
    def __init__(
        self,
        architecture: Architecture,
        arrays: Mapping[str, Array],
        ops: Ops,
        layout: CacheLayout,
        options: EngineOptions,
        updates: Mapping[str, Updates] = {},
        tower: TowerConfig | None = None,
    ) -> None:
        self._reads_blocks = bool(architecture.config.longest_block)  # of text
        longest_text = options.step_tokens + architecture.config.longest_block
        architecture = (
            replace(architecture, config=tower.applied_to(architecture.config)) if tower else architecture
        )
        self.config, self.embedding = architecture.config, arrays["embedding"]
        self._variables = decoder_variables(architecture, arrays, updates)
        self._has_adapters = bool(updates)
        # A program is given these to keep, so whoever runs one must put back those that it returns.
        self.pages = tuple(ops.new_pages(group.shape, group.dtype) for group in layout.groups)
        self._longest_table = max(pages_for(layout.context), STATE_TABLE)
        self._page_tables = self.new_page_tables(options.max_batch)
        small, has_hooks = min(SMALL_STEP, options.step_tokens), options.introspection
        if has_hooks:
            self._hook_tables = HookTables(architecture.config, options)
        # Even empty, the hooks' tables would cost a small model's decoding 2%.
        buckets = {
            _Bucket(small, False),
            _Bucket(small, has_hooks),
            _Bucket(longest_text, has_hooks),
        }
        if tower:
            rows = options.step_tokens + self.config.longest_block
            self._soft_values = aligned_zeros((rows, self.config.width), np.float32)
            buckets.add(_Bucket(rows, has_hooks, has_images=True))
        step = Decoder(architecture, ops).apply
        self.programs = {
            bucket: compile_for(step, *self._arguments(self._batch((), {}, {}, {}, bucket)), donate=3)
            for bucket in buckets
        }

    def run(
        self,
        plan: StepPlan,
        hooks: Mapping[SequenceId, Hooks] = {},
        adapters: Mapping[SequenceId, int] = {},
        soft_tokens: Mapping[bytes, np.ndarray] = {},
    ) -> StepOutput:
        """`adapters` has the numbers that the updates know them by. A failure loses the cache."""
        needs = sum(len(chunk.tokens) for chunk in plan), bool(hooks), any(chunk.images for chunk in plan)
        bucket = min(each for each in self.programs if all(map(ge, each, needs)))
        batch = self._batch(plan, hooks, adapters, soft_tokens, bucket)
        _, hidden, self.pages, captured = self.programs[bucket](*self._arguments(batch))
        return StepOutput(
            np.asarray(hidden)[: batch.output_rows],
            np.asarray(captured)[: batch.captures.real] if batch.captures else np.empty(0),
        )

    def new_page_tables(self, sequences: int) -> tuple[np.ndarray, ...]:
        return tuple(aligned_zeros((sequences, self._longest_table), np.int32) for _ in self.pages)

    def _arguments(self, batch: Batch) -> tuple[object, ...]:
        return self._variables, batch, self._page_tables, self.pages

    def _batch(
        self,
        plan: StepPlan,
        hooks: Mapping[SequenceId, Hooks],
        adapters: Mapping[SequenceId, int],
        soft_tokens: Mapping[bytes, np.ndarray],
        bucket: _Bucket,
    ) -> Batch:
        outputs: list[tuple[int, int, int]] = []
        others: list[tuple[int, int, int]] = []
        for slot, chunk in enumerate(plan):
            for tables, table in zip(self._page_tables, chunk.page_tables, strict=True):
                tables[slot, : len(table)] = table
            for position, token in enumerate(chunk.tokens, chunk.start):
                (outputs if position in chunk.outputs else others).append((token, position, slot))
        rows = np.array(outputs + others, np.int32).reshape(-1, 3)
        columns = np.zeros((3, bucket.rows), np.int32)
        columns[:, : len(rows)] = rows.T
        hook_tables = self._hook_tables.fill(plan, hooks) if bucket.has_hooks else (None, None)
        by_slot = np.array([*(adapters.get(chunk.sequence, 0) for chunk in plan), 0], np.int32)
        by_row = by_slot[columns[2]] if self._has_adapters else None
        block_ends = _block_ends(plan, *columns[1:]) if self._reads_blocks or bucket.has_images else None
        soft = self._place_images(plan, soft_tokens, columns[:, : len(rows)]) if bucket.has_images else None
        return Batch._make(
            [*columns, np.int32(len(rows)), np.int32(len(outputs)), *hook_tables, by_row, block_ends, soft]
        )

    def _place_images(
        self, plan: StepPlan, soft_tokens: Mapping[bytes, np.ndarray], columns: np.ndarray
    ) -> SoftTokens:
        """Also sets those rows' tokens to 0, which is the one whose per-layer embeddings they take."""
        (tokens, positions, slots), is_soft = columns, np.zeros(len(self._soft_values), bool)
        for slot, chunk in enumerate(plan):
            for image in chunk.images:
                rows = np.flatnonzero((slots == slot) & (image.start <= positions) & (positions < image.stop))
                self._soft_values[rows] = soft_tokens[image.digest][positions[rows] - image.start]
                is_soft[rows], tokens[rows] = True, 0
        return SoftTokens._make([self._soft_values, is_soft])


def _block_ends(plan: StepPlan, positions: np.ndarray, slots: np.ndarray) -> np.ndarray:
    ends = positions.copy()
    for slot, chunk in enumerate(plan):
        for block in chunk.blocks:
            ends[(slots == slot) & (block.start <= positions) & (positions < block.stop)] = block.stop - 1
    return ends
