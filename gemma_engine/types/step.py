"""One step of the engine, as the scheduler plans it. Nothing here changes once it is made."""

from typing import NamedTuple

from gemma_engine.types.vision import ImageSpan


class SequenceId(NamedTuple):
    request: str
    branch: int = 0  # a request may need more sequences than the one that it continues


class Chunk(NamedTuple):
    """The part of one sequence that a step computes."""

    sequence: SequenceId
    start: int
    tokens: tuple[int, ...]  # known tokens, and then any drafts
    outputs: range  # the last of its positions: those whose output is wanted
    page_tables: tuple[memoryview, ...]  # a read-only copy from each cache group
    blocks: tuple[range, ...] = ()  # of positions that see each other both ways
    images: tuple[ImageSpan, ...] = ()  # those that it overlaps

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def token_at(self, position: int) -> int:
        return self.tokens[position - self.start]


StepPlan = tuple[Chunk, ...]
