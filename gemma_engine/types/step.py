"""One step of the engine, as the scheduler plans it. Nothing here changes once it is made."""

from typing import NamedTuple

import numpy as np

from gemma_engine.types.model import WHOLE_PROMPT

BASE_MODEL = 0  # as `Chunk.adapter`; the adapters are numbered from 1
MAX_GROUP_SIZE = 2  # sequences that one request may need


class SequenceId(NamedTuple):
    request: str
    branch: int = 0  # a request may need more sequences than the one that it continues


class Edit(NamedTuple):
    """Adds `(h . u) * w` to each of a chunk's outputs h of that layer; with no u, `|h| * w`."""

    layer: int
    u: np.ndarray | None
    w: np.ndarray
    position: int | None = None  # if it is for one only


class Hooks(NamedTuple):
    """What a step does to a chunk after each layer."""

    edits: tuple[Edit, ...] = ()
    captured_layers: tuple[int, ...] = ()
    captured_positions: range = range(0)  # among the chunk's `outputs`


class SoftRun(NamedTuple):
    """Soft tokens, which take the place of the token embeddings at these positions."""

    positions: range
    values: np.ndarray  # [positions, width]


class Chunk(NamedTuple):
    """The part of one sequence that a step computes."""

    sequence: SequenceId
    start: int
    tokens: tuple[int, ...]  # known tokens, and then any drafts
    outputs: range  # the last of its positions: those whose output is wanted
    page_tables: tuple[memoryview, ...]  # a read-only copy from each cache group
    blocks: tuple[range, ...] = ()  # of positions that see each other both ways; only those that it reaches
    soft_runs: tuple[SoftRun, ...] = ()
    adapter: int = BASE_MODEL
    hooks: Hooks | None = None
    second_text_at: int = WHOLE_PROMPT  # the position from which tokens are of the second type

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def token_at(self, position: int) -> int:
        return self.tokens[position - self.start]


StepPlan = tuple[Chunk, ...]  # all that the runner needs to know
