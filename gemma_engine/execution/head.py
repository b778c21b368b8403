"""The output head: a row's few best tokens where they are enough, and all its logits where they are not."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gemma_engine.execution.programs import aligned_zeros, compile_for
from gemma_engine.kernels.layout import PANEL_ROWS
from gemma_engine.layers import Architecture
from gemma_engine.ops import Int, Ops
from gemma_engine.sampling import SHORTLIST, Draw, Sampler, Scores

ROWS_AT_ONCE = 32  # all the logits of one Gemma row are 1 MiB, and a prompt may want thousands
_TOKENS_AT_ONCE = 256

LogitsKind = Literal["all", "best", "none"]


class LogitsRequest(NamedTuple):
    """What one row needs of the head."""

    kind: LogitsKind
    draw: Draw = Draw(alternatives=0)


class Head:
    def __init__(
        self,
        architecture: Architecture,
        arrays: Mapping[str, Array],
        ops: Ops,
        sampler: Sampler,
        screened: bool,
    ) -> None:
        config = architecture.config
        self._sampler = sampler
        self._bans = bool(config.banned_tokens)
        self._vocab_size = config.vocab_size
        self._width = config.width
        self._head = arrays[architecture.head]
        self._screen = arrays["screen"] if screened else None
        panels = self._head.shape[1]
        drawable = np.arange(PANEL_ROWS * panels) < config.vocab_size
        drawable[list(config.banned_tokens)] = False
        self.drawable = np.packbits(drawable, bitorder="little").view(np.uint16)
        self._input = aligned_zeros((ROWS_AT_ONCE, config.width), np.float32)
        self._allowed = aligned_zeros((ROWS_AT_ONCE, panels), np.uint16)

        def capped(logits: Array, rows: Int) -> Array:
            return ops.soft_cap(logits, rows, cap=config.logit_cap) if config.logit_cap else logits

        def shortlist(x: Array, head: Array, screen: Array, allowed: Array, rows: Int) -> tuple[Array, Array]:
            count = min(SHORTLIST, config.vocab_size)
            tokens, logits = ops.best_tokens(x, head, screen, allowed, rows, count=count)
            return tokens, capped(logits, rows)

        rows = 0
        self._shortlist = compile_for(shortlist, self._input, self._head, self._screen, self._allowed, rows)
        # Each product writes over the last: fresh memory for the logits would cost as much as sampling them.
        self._logits = jnp.zeros((ROWS_AT_ONCE, PANEL_ROWS * panels))
        self._project = compile_for(
            lambda x, head, rows, _: capped(ops.linear(x, head, 0, rows), rows),
            self._input,
            self._head,
            rows,
            self._logits,
            donate=3,
        )
        self._look_up = compile_for(
            partial(ops.embed, scale=1), self._head, np.zeros(_TOKENS_AT_ONCE, np.int32), rows
        )

    def score(self, hidden: np.ndarray, requests: Sequence[LogitsRequest]) -> Iterator[Scores]:
        """One `Scores` for each row, computed as they are taken."""
        kinds = np.array([request.kind for request in requests], str)
        sources: dict[str, Iterator[Scores]] = {
            "none": (Scores(np.empty(0), None, row) for row in hidden[kinds == "none"])
        }
        for kind, compute in (("all", self._all_logits), ("best", self._shortlists)):
            draws = [request.draw for request in requests if request.kind == kind]
            sources[kind] = self._in_groups(compute, hidden[kinds == kind], draws)
        return (next(sources[request.kind]) for request in requests)

    def sample(self, scores: Sequence[Scores], draws: Sequence[Draw]) -> list[Scores]:
        if self._bans:  # a grammar's own mask allows no special token that it does not name
            draws = [draw._replace(allowed=self.drawable) if draw.allowed is None else draw for draw in draws]
        return self._sampler(scores, draws)

    def rows(self, tokens: Sequence[int]) -> np.ndarray:
        """These tokens' rows of the head, in float32. Any thread may call this."""
        return np.concatenate([np.empty((0, self._width), np.float32), *self._rows_in_parts(tokens)])

    def mean_row(self) -> np.ndarray:
        sums = [part.sum(axis=0) for part in self._rows_in_parts(range(self._vocab_size))]
        return np.sum(sums, axis=0) / np.float32(self._vocab_size)

    def _rows_in_parts(self, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        for first in range(0, len(tokens), _TOKENS_AT_ONCE):
            some = np.array(tokens[first : first + _TOKENS_AT_ONCE], np.int32)
            rows = self._look_up(self._head, np.resize(some, _TOKENS_AT_ONCE), len(some))
            yield np.asarray(rows)[: len(some)]

    def _in_groups(
        self, compute: Callable[[np.ndarray, list[Draw]], list[Scores]], hidden: np.ndarray, draws: list[Draw]
    ) -> Iterator[Scores]:
        for first in range(0, len(hidden), ROWS_AT_ONCE):
            rows = hidden[first : first + ROWS_AT_ONCE]
            own = draws[first : first + ROWS_AT_ONCE]
            self._input[: len(rows)] = rows
            yield from self.sample(compute(rows, own), own)

    def _all_logits(self, hidden: np.ndarray, draws: list[Draw]) -> list[Scores]:
        self._logits = self._project(self._input, self._head, len(hidden), self._logits)
        return list(map(Scores, np.asarray(self._logits)[:, : self._vocab_size], repeat(None), hidden))

    def _shortlists(self, hidden: np.ndarray, draws: list[Draw]) -> list[Scores]:
        for bits, draw in zip(self._allowed, draws, strict=False):
            bits[:] = self.drawable if draw.allowed is None else draw.allowed[: len(bits)]
        tokens, logits = self._shortlist(self._input, self._head, self._screen, self._allowed, len(hidden))
        return list(map(Scores, np.asarray(logits), np.asarray(tokens), hidden))
