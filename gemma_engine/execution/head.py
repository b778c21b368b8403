"""The output head: a row's few best tokens where they are enough, and all its logits where they are not."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Literal, NamedTuple

import numpy as np
from jax import Array

from gemma_engine.execution.programs import aligned_zeros, compile_for
from gemma_engine.layers import Architecture
from gemma_engine.ops import Ops
from gemma_engine.sampling import SHORTLIST, Scores

ROWS_AT_ONCE = 32  # all the logits of one Gemma row are 1 MiB, and a prompt may want thousands
_TOKENS_AT_ONCE = 256


class LogitsRequest(NamedTuple):
    """What one row needs of the head."""

    kind: Literal["all", "best", "none"]
    allowed: np.ndarray | None = None  # for a shortlist: a bit for each token that may be on it


class Head:
    def __init__(
        self, architecture: Architecture, arrays: Mapping[str, Array], ops: Ops, screened: bool
    ) -> None:
        config = architecture.config
        self._vocab_size = config.vocab_size
        self._width = config.width
        self._head = arrays[architecture.head]
        self._screen = arrays["screen"] if screened else None
        panels = self._head.shape[1]
        self._real_tokens = np.packbits(np.arange(16 * panels) < config.vocab_size, bitorder="little").view(
            np.uint16
        )
        self._input = aligned_zeros((ROWS_AT_ONCE, config.width), np.float32)
        self._allowed = aligned_zeros((ROWS_AT_ONCE, panels), np.uint16)

        count, rows = min(SHORTLIST, config.vocab_size), 0
        self._shortlist = compile_for(
            partial(ops.best_tokens, count=count), self._input, self._head, self._screen, self._allowed, rows
        )
        self._project = compile_for(ops.linear, self._input, self._head, 0, rows)
        self._look_up = compile_for(
            partial(ops.embed, scale=1), self._head, np.zeros(_TOKENS_AT_ONCE, np.int32), rows
        )

    def score(self, hidden: np.ndarray, requests: Sequence[LogitsRequest]) -> Iterator[Scores]:
        """One `Scores` for each row, computed as they are taken."""
        kinds = np.array([request.kind for request in requests], str)
        sources = {
            "all": self._all_logits(hidden[kinds == "all"]),
            "best": self._shortlists(
                hidden[kinds == "best"], [each.allowed for each in requests if each.kind == "best"]
            ),
            "none": repeat(Scores(np.empty(0))),
        }
        return (
            next(sources[request.kind])._replace(hidden=row)
            for request, row in zip(requests, hidden, strict=True)
        )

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

    def _all_logits(self, hidden: np.ndarray) -> Iterator[Scores]:
        for _, rows in self._load(hidden):
            logits = np.asarray(self._project(self._input, self._head, 0, rows))
            yield from map(Scores, logits[:rows, : self._vocab_size])

    def _shortlists(self, hidden: np.ndarray, allowed: list[np.ndarray | None]) -> Iterator[Scores]:
        for first, rows in self._load(hidden):
            for bits, mask in zip(self._allowed, allowed[first : first + rows], strict=False):
                bits[:] = self._real_tokens if mask is None else mask[: len(bits)]
            tokens, logits = self._shortlist(self._input, self._head, self._screen, self._allowed, rows)
            yield from map(Scores, np.asarray(logits)[:rows], np.asarray(tokens))

    def _load(self, hidden: np.ndarray) -> Iterator[tuple[int, int]]:
        for first in range(0, len(hidden), ROWS_AT_ONCE):
            rows = min(ROWS_AT_ONCE, len(hidden) - first)
            self._input[:rows] = hidden[first : first + rows]
            yield first, rows
