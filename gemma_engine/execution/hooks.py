"""Edits to layers' outputs, and captures of them. They reach a step as tables, so nothing recompiles."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gemma_engine.execution.programs import aligned_zeros
from gemma_engine.ops import Captures, Edits
from gemma_engine.types import (
    MAX_INTERVENTIONS,
    WORKSPACE_TOKENS,
    EngineOptions,
    ModelConfig,
    SequenceId,
    StepPlan,
)


class Edit(NamedTuple):
    """Adds `(h . u) * w` to each of a chunk's outputs h of that layer; with no u, `|h| * w`."""

    layer: int
    u: np.ndarray | None
    w: np.ndarray
    position: int = -1  # if it is for one only


class Hooks(NamedTuple):
    """Of one chunk."""

    edits: Sequence[Edit] = ()
    captured_layers: tuple[int, ...] = ()
    captured_positions: range = range(0)  # among the chunk's `outputs`


class HookTables:
    """Refilled for each step. They are sized for the worst, but memory that is never written takes none."""

    def __init__(self, config: ModelConfig, options: EngineOptions) -> None:
        edits = min(options.max_batch, options.step_tokens) * MAX_INTERVENTIONS * len(config.layers)
        edits += WORKSPACE_TOKENS * (options.step_tokens + len(config.layers))
        self._edit_places = aligned_zeros((edits, 4), np.int32)
        self._edit_vectors = aligned_zeros((edits, 2, config.width), np.float32)
        self._capture_places = aligned_zeros((options.step_tokens + len(config.layers), 2), np.int32)

    def fill(self, plan: StepPlan, hooks: Mapping[SequenceId, Hooks]) -> tuple[Edits, Captures]:
        edits: list[tuple[int, Edit]] = []
        captures: list[tuple[int, int]] = []
        first_row = 0  # of the chunk's outputs, which come first in a batch
        for slot, chunk in enumerate(plan):
            own = hooks.get(chunk.sequence, Hooks())
            edits += [(slot, edit) for edit in own.edits]
            rows = (first_row + position - chunk.outputs.start for position in own.captured_positions)
            captures += [(layer, row) for row in rows for layer in own.captured_layers]
            first_row += len(chunk.outputs)
        for index, (slot, (layer, u, w, position)) in enumerate(edits):
            self._edit_places[index] = layer, slot, u is None, position
            self._edit_vectors[index] = w if u is None else u, w
        self._capture_places[: len(captures)] = np.reshape(captures, (-1, 2))
        return (
            Edits._make([self._edit_places, self._edit_vectors, np.int32(len(edits))]),
            Captures._make([self._capture_places, np.int32(len(captures))]),
        )
