"""How much a step may hold: as many tokens as were compiled for, and no more than streams can wait for.

Work is counted in tokens at the start of a context. One further on is more work, for the keys that it reads.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from gemma_engine.core.sequence import Sequence
from gemma_engine.kernels.layout import BLOCKS, PANEL_ROWS
from gemma_engine.types import ModelConfig, WeightType

STEP_WORK = 8  # reading the weights takes at least as long as computing this many tokens
LEAST_WORK = 16  # for prompts in a step, or on a slow machine they would never end
ATTENTION_SLOWNESS = 2  # its multiply-adds have 16 bits, where those of products mostly have 8


class Pacer:
    """Learns from each step how much work takes `gap_s` on this machine, under its present load."""

    def __init__(self, config: ModelConfig, gap_s: float, precision: WeightType = "q8") -> None:
        self._gap_s = gap_s
        # Narrower weights are read sooner, and must be unpacked meanwhile. The square fits AVX2, where rows
        # cost most. Wider weights are also slower to multiply.
        block = BLOCKS[precision]
        self._reading = STEP_WORK * min(1, block.size / (PANEL_ROWS * block.columns)) ** 2
        self._seconds = 0.0  # for a token's work
        self._per_key: Counter[int | None] = Counter()  # multiply-adds, by window
        self._per_token = 0
        self._in_experts = 0  # of those
        for spec in config.layers:
            routed = spec.experts.chosen * spec.experts.width if spec.experts else 0
            projected = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
            self._per_token += config.width * (projected + 3 * (spec.ffn_width + routed))
            self._in_experts += 3 * config.width * routed
            self._per_key[spec.window] += 0 if spec.recurrence else 2 * spec.heads * spec.head_dim

    @property
    def work_per_step(self) -> float:
        return self._gap_s / self._seconds - STEP_WORK if self._seconds else math.inf

    def seconds_for(self, work: float) -> float:
        """Of a step with so much, but no more than streams should wait."""
        return min(self._gap_s, self._seconds * (STEP_WORK + work))

    def seconds_to_read(self, positions: range) -> float:
        """Of a prompt, with nothing beside it."""
        return self._seconds * len(positions) * self.work_at((positions.start + positions.stop) // 2)

    def work_at(self, position: int) -> float:
        keys = sum(each * min(position, window or position) for window, each in self._per_key.items())
        return 1 + ATTENTION_SLOWNESS * keys / self._per_token

    def row_price(self, position: int, streams: Collection[int]) -> float:
        """Of one more row there, in the tokens that streams at these positions would get in its time.

        Rows share the reading of most weights, but each brings its own experts, and has its own attention.
        """
        reading_experts = self._reading * self._in_experts / self._per_token
        step = self._reading - reading_experts + sum(self.work_at(each) + reading_experts for each in streams)
        return (self.work_at(position) + reading_experts) / step * len(streams)

    def learn(self, work: float, seconds: float) -> None:
        latest = seconds / (STEP_WORK + work)
        self._seconds = (latest + (self._seconds or latest)) / 2


class Budget:
    """What is left of one step."""

    def __init__(self, tokens: int, pacer: Pacer | None = None) -> None:
        self.spent = 0.0  # work
        self._tokens = tokens
        self._work = math.inf
        self._pacer = pacer

    def __bool__(self) -> bool:
        return self._tokens > 0 and self._work > 0

    def keep_pace(self) -> None:
        """What has been spent so far is for streams, which will wait for all the rest."""
        if self._pacer:
            self._work = max(self._pacer.work_per_step - self.spent, self.spent, LEAST_WORK)

    def reach(self, sequence: Sequence) -> int:
        return sequence.reach(math.ceil(min(self._tokens, self._work / self._work_of(sequence))))

    def spend(self, sequence: Sequence, end: int) -> None:
        work = sequence.cost(end) * self._work_of(sequence)
        self._tokens -= sequence.cost(end)
        self._work = max(0, self._work - work)
        self.spent += work

    @contextmanager
    def share(self, fraction: float) -> Iterator[None]:
        """Inside, only that much of it can be spent."""
        withheld_tokens = round(self._tokens * (1 - fraction))
        withheld_work = self._work * (1 - fraction) if self._work < math.inf else 0
        self._tokens -= withheld_tokens
        self._work -= withheld_work
        yield
        self._tokens += withheld_tokens
        self._work += withheld_work

    def _work_of(self, sequence: Sequence) -> float:
        return self._pacer.work_at(sequence.computed) if self._pacer else 1
