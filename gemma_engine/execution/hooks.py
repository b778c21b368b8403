"""Edits to layers' outputs, and captures of them. They reach a step as tables, so nothing recompiles."""

import numpy as np

from gemma_engine.execution.programs import aligned_zeros
from gemma_engine.ops import Captures, Edits
from gemma_engine.types import (
    MAX_GROUP_SIZE,
    MAX_INTERVENTIONS,
    WORKSPACE_TOKENS,
    Edit,
    EngineOptions,
    ModelConfig,
    StepPlan,
)

_EVERY_POSITION = -1  # as the kernel spells it


class HookTables:
    """Refilled for each step. They are sized for the worst, but memory that is never written takes none."""

    def __init__(self, config: ModelConfig, options: EngineOptions) -> None:
        chunks = min(MAX_GROUP_SIZE * options.max_batch, options.step_size)
        edits = chunks * MAX_INTERVENTIONS * len(config.layers)
        edits += WORKSPACE_TOKENS * (options.step_size + len(config.layers))
        self._edit_places = aligned_zeros((edits, 4), np.int32)
        self._edit_vectors = aligned_zeros((edits, 2, config.width), np.float32)
        self._capture_places = aligned_zeros((options.step_size + len(config.layers), 2), np.int32)

    def edits(self, plan: StepPlan) -> Edits:
        edits: list[tuple[int, Edit]] = []
        for slot, chunk in enumerate(plan):
            if chunk.hooks:
                edits += [(slot, edit) for edit in chunk.hooks.edits]
        for index, (slot, edit) in enumerate(edits):
            steers = edit.u is None
            position = _EVERY_POSITION if edit.position is None else edit.position
            self._edit_places[index] = edit.layer, slot, steers, position
            self._edit_vectors[index] = edit.w if steers else edit.u, edit.w
        return Edits(self._edit_places, self._edit_vectors, real=np.int32(len(edits)))

    def captures(self, plan: StepPlan) -> Captures:
        captures: list[tuple[int, int]] = []
        first_row = 0  # of the chunk's outputs, which come first in a batch
        for chunk in plan:
            if hooks := chunk.hooks:
                rows = (first_row + position - chunk.outputs.start for position in hooks.captured_positions)
                captures += [(layer, row) for row in rows for layer in hooks.captured_layers]
            first_row += len(chunk.outputs)
        self._capture_places[: len(captures)] = np.reshape(captures, (-1, 2))
        return Captures(self._capture_places, real=np.int32(len(captures)))
