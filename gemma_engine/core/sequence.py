"""What the scheduler holds. A sequence says how far it can go, and what that costs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.core.spans import SpanInputs
from gemma_engine.lens.tap import Tap
from gemma_engine.types import BASE_MODEL, WHOLE_PROMPT, Chunk, SequenceId


class Surcharge(NamedTuple):
    """What a position costs beyond the one token that it is."""

    per_position: int = 0
    per_output: int = 0  # for a position whose output is wanted, from `outputs_from` on
    outputs_from: int = 0


class Sequence(CachedTokens):
    def __init__(
        self,
        id: SequenceId,
        tokens: Iterable[int],
        output_from: int,
        *,
        scope: bytes | None = b"",
        surcharge: Surcharge = Surcharge(),
        blocks: tuple[range, ...] = (),
        adapter: int = BASE_MODEL,
        spans: SpanInputs | None = None,
        tap: Tap | None = None,
        second_text_at: int = WHOLE_PROMPT,
    ) -> None:
        super().__init__(tokens, output_from, scope, tuple(spans.media) if spans else (), adapter)
        self.id = id
        self.span_inputs = spans
        self._surcharge = surcharge
        self._blocks = blocks  # each is computed in one step
        self._tap = tap
        self._second_text_at = second_text_at

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def frontier(self) -> int:
        """How far it can be computed now. Beyond lie tokens that are unknown, or that wait for other work."""
        frontier = len(self.tokens)
        if self.span_inputs and (span := self.span_inputs.next_unencoded(self.computed)):
            frontier = min(frontier, span.start)
        if self._tap and self._tap.frontier is not None:
            frontier = min(frontier, self._tap.frontier)
        return frontier

    def cost(self, end: int, cached: int = 0) -> int:
        """Of computing it that far, in tokens. One that waits will skip those that are `cached`."""
        positions = end - max(self.computed, cached)
        outputs = max(0, end - self._surcharged_from)
        return positions * (1 + self._surcharge.per_position) + outputs * self._surcharge.per_output

    def reach(self, budget: int) -> int:
        """How far that budget takes it. It may overspend by one position or block, so that any can run."""
        price = 1 + self._surcharge.per_position
        num_plain = self._surcharged_from - self.computed
        num_outputs = max(1, (budget - num_plain * price) // (price + self._surcharge.per_output))
        end = self.computed + min(math.ceil(budget / price), num_plain + num_outputs)
        for block in self._blocks:
            if block.start < end < block.stop:
                return block.start if block.start > self.computed else block.stop
        return end

    def chunk(self, tokens: tuple[int, ...], page_tables: tuple[memoryview, ...]) -> Chunk:
        """Its part of a step that computes these tokens next."""
        start = self.computed
        end = start + len(tokens)
        return Chunk(
            sequence=self.id,
            start=start,
            tokens=tokens,
            outputs=range(max(start, self.output_from), end),
            page_tables=page_tables,
            blocks=tuple(block for block in self._blocks if block.start < end and start < block.stop),
            soft_runs=self.span_inputs.soft_runs(start, end) if self.span_inputs else (),
            adapter=self.adapter,
            hooks=self._tap.hooks(start, end) if self._tap else None,
            second_text_at=self._second_text_at,
        )

    @property
    def _surcharged_from(self) -> int:
        return max(self.computed, self.output_from, self._surcharge.outputs_from)


@dataclass(eq=False)
class SequenceGroup:
    """One request's sequences. They are admitted, scheduled and preempted as one, and get the same tokens.

    Most requests have a single sequence. Guidance adds one for the negative prompt, and workspace off a twin.
    """

    sequences: tuple[Sequence, ...]
    priority: int = 0
    flex: bool = False
    owner: str = ""

    @property
    def id(self) -> str:
        return self.sequences[0].id.request

    @property
    def rank(self) -> tuple[bool, int]:
        """Lower runs first."""
        return self.flex, self.priority

    @property
    def is_decoding(self) -> bool:
        return all(sequence.num_uncomputed <= 1 for sequence in self.sequences)

    @property
    def cost(self) -> int:
        """Of all its known tokens that have yet to be computed."""
        return sum(sequence.cost(len(sequence.tokens)) for sequence in self.sequences)
