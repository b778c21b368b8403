"""Runs the decoder on a step's plan. Owns the cache's pages, and never compiles for a step."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from gemma_engine.cache.layout import CacheLayout, pages_for
from gemma_engine.execution.hooks import HookTables
from gemma_engine.execution.programs import aligned_zeros, compile_for
from gemma_engine.kernels.layout import STATE_TABLE, PackedLoras
from gemma_engine.layers import Architecture
from gemma_engine.layers.decoder import Decoder, decoder_variables
from gemma_engine.layers.parameters import storage_of
from gemma_engine.ops import Batch, Ops, SoftTokens
from gemma_engine.system.memory import give_back
from gemma_engine.types import (
    BASE_MODEL,
    MAX_GROUP_SIZE,
    USUAL_STEP_TOKENS,
    EngineOptions,
    StepPlan,
    TowerConfig,
)

# The kernels skip padding, so few sizes are enough. The small ones keep decoding's buffers compact.
SMALL_STEP = 16


class _Bucket(NamedTuple):
    """The steps that one compiled program can run."""

    rows: int
    has_hooks: bool
    has_soft_tokens: bool = False

    def can_run(self, needed: "_Bucket") -> bool:
        return all(ours >= theirs for ours, theirs in zip(self, needed, strict=True))


class Programs(NamedTuple):
    """Compiled for one set of adapters, whose arrays' shapes they depend on."""

    loras: Mapping[str, PackedLoras]
    variables: Mapping[str, object]
    by_bucket: dict[_Bucket, jax.stages.Compiled]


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
        loras: Mapping[str, PackedLoras] = {},
        tower: TowerConfig | None = None,
        hears: bool = False,
    ) -> None:
        self._reads_blocks = bool(architecture.config.longest_block)  # of text
        longest_text = options.step_size + architecture.config.longest_block
        if tower:
            architecture = replace(architecture, config=tower.applied_to(architecture.config))
        self.config = architecture.config
        self.token_table = arrays["embedding"]
        self._architecture = architecture
        self._arrays = arrays
        # A program is given these to keep, so whoever runs one must put back those that it returns.
        self.pages = tuple(ops.new_pages(group.shape, group.dtype) for group in layout.groups)
        self._longest_table = max(pages_for(layout.context), STATE_TABLE)
        self._page_tables = self.new_page_tables(MAX_GROUP_SIZE * options.max_batch)
        small = min(SMALL_STEP, options.step_size)
        has_hooks = options.introspection
        if has_hooks:
            self._hook_tables = HookTables(architecture.config, options)
        # Even empty, the hooks' tables would cost a small model's decoding 2%.
        buckets = {
            _Bucket(small, False),
            _Bucket(small, has_hooks),
            _Bucket(longest_text, has_hooks),
        }
        if options.step_size > USUAL_STEP_TOKENS:  # buffers so large are mapped afresh for every step
            buckets.add(_Bucket(USUAL_STEP_TOKENS, has_hooks))
        if tower or hears:
            rows = options.step_size + self.config.longest_block
            self._soft_values = aligned_zeros((rows, self.config.width), np.float32)
            buckets.add(_Bucket(rows, has_hooks, has_soft_tokens=True))
        self._decoder = Decoder(architecture, ops, storage_of(arrays))
        self._examples = {bucket: self._batch((), bucket) for bucket in buckets}
        self._page_shapes = tuple(jax.ShapeDtypeStruct(pages.shape, pages.dtype) for pages in self.pages)
        self.programs = self.compile(loras)  # which may be replaced between two steps

    def compile(self, loras: Mapping[str, PackedLoras]) -> Programs:
        """Any thread may call this, even during a step."""
        variables = decoder_variables(self._architecture, self._arrays, loras)
        by_bucket = {}
        for bucket, batch in self._examples.items():
            example = _with_adapters((), batch) if loras else batch
            arguments = variables, example, self._page_tables, self._page_shapes
            by_bucket[bucket] = compile_for(self._decoder.apply, *arguments, donate=3)
        return Programs(loras, variables, by_bucket)

    def run(self, plan: StepPlan) -> StepOutput:
        """A failure loses the cache."""
        needed = _Bucket(
            rows=sum(len(chunk.tokens) for chunk in plan),
            has_hooks=any(chunk.hooks for chunk in plan),
            has_soft_tokens=any(chunk.soft_runs for chunk in plan),
        )
        loras, variables, programs = self.programs
        bucket = min(each for each in programs if each.can_run(needed))
        batch = self._batch(plan, bucket)
        if loras:
            batch = _with_adapters(plan, batch)
        for slot, chunk in enumerate(plan):
            for tables, table in zip(self._page_tables, chunk.page_tables, strict=True):
                tables[slot, : len(table)] = table
        _, hidden, self.pages, captured = programs[bucket](variables, batch, self._page_tables, self.pages)
        return StepOutput(
            np.asarray(hidden)[: batch.output_rows],
            np.asarray(captured)[: batch.captures.real] if batch.captures else np.empty(0),
        )

    def page_memory(self) -> list[np.ndarray]:
        """The pages themselves, for other threads. The native ops write in place, so they never move.

        JAX knows nothing of these arrays, or it would copy the cache at every step. A failed run frees them.
        """
        arrays = []
        for pages in self.pages:
            memory = (ctypes.c_byte * pages.nbytes).from_address(pages.unsafe_buffer_pointer())
            memory.owner = self  # type: ignore[attr-defined]
            arrays.append(np.frombuffer(memoryview(memory), pages.dtype).reshape(pages.shape))
        return arrays

    def give_back(self, unused: Sequence[range]) -> None:
        """The memory of these pages of each cache group."""
        for memory, pages in zip(self.page_memory(), unused, strict=True):
            for layer in memory[:, pages.start : pages.stop]:
                give_back(layer.ctypes.data, layer.nbytes)

    def new_page_tables(self, sequences: int) -> tuple[np.ndarray, ...]:
        return tuple(aligned_zeros((sequences, self._longest_table), np.int32) for _ in self.pages)

    def _batch(self, plan: StepPlan, bucket: _Bucket) -> Batch:
        batch = _flatten(plan, bucket.rows)
        if bucket.has_hooks:
            batch = batch._replace(
                edits=self._hook_tables.edits(plan), captures=self._hook_tables.captures(plan)
            )
        if self._reads_blocks or bucket.has_soft_tokens:
            batch = batch._replace(block_ends=_block_ends(plan, batch))
        if self.config.encoder:
            batch = _with_token_types(plan, batch)
        if bucket.has_soft_tokens:
            batch = self._with_soft_tokens(plan, batch)
        return batch

    def _with_soft_tokens(self, plan: StepPlan, batch: Batch) -> Batch:
        is_soft = np.zeros(len(self._soft_values), bool)
        for slot, chunk in enumerate(plan):
            for run in chunk.soft_runs:
                rows = _rows_of(batch, slot, run.positions)
                self._soft_values[rows] = run.values[batch.positions[rows] - run.positions.start]
                is_soft[rows] = True
        tokens = np.where(is_soft, 0, batch.tokens)  # a soft token takes token 0's per-layer embeddings
        return batch._replace(tokens=tokens, soft_tokens=SoftTokens(self._soft_values, is_soft))


def _flatten(plan: StepPlan, size: int) -> Batch:
    """A row for each token, and then padding."""
    outputs: list[tuple[int, int, int]] = []
    others: list[tuple[int, int, int]] = []
    for slot, chunk in enumerate(plan):
        for position, token in enumerate(chunk.tokens, chunk.start):
            rows = outputs if position in chunk.outputs else others
            rows.append((token, position, slot))
    rows = outputs + others
    columns = np.zeros((3, size), np.int32)
    columns[:, : len(rows)] = np.array(rows, np.int32).reshape(-1, 3).T
    return Batch.of_columns(columns, num_rows=len(rows), num_outputs=len(outputs))


def _with_adapters(plan: StepPlan, batch: Batch) -> Batch:
    by_slot = np.array([chunk.adapter for chunk in plan] or [BASE_MODEL], np.int32)
    return batch._replace(adapters=by_slot[batch.sequences])


def _with_token_types(plan: StepPlan, batch: Batch) -> Batch:
    by_slot = np.array([chunk.second_text_at for chunk in plan] or [0])
    return batch._replace(token_types=(batch.positions >= by_slot[batch.sequences]).astype(np.int32))


def _block_ends(plan: StepPlan, batch: Batch) -> np.ndarray:
    ends = np.array(batch.positions)
    for slot, chunk in enumerate(plan):
        for block in chunk.blocks:
            ends[_rows_of(batch, slot, block)] = block.stop - 1
    return ends


def _rows_of(batch: Batch, slot: int, positions: range) -> np.ndarray:
    is_within = (positions.start <= batch.positions) & (batch.positions < positions.stop)
    return np.flatnonzero((is_within & (batch.sequences == slot))[: batch.rows])
