"""The output head: a row's few best tokens where they are enough, and all its logits where they are not."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from gemma_engine.ops import Ops, Site
from gemma_engine.sampling import SHORTLIST, Scores
from gemma_engine.spec import ModelConfig

ROWS_AT_ONCE = 32  # all the logits of one Gemma row are 1 MiB, and a prompt may want thousands


class Head:
    def __init__(self, config: ModelConfig, weights: dict[str, Array], ops: Ops, screened: bool) -> None:
        self._vocab_size = config.vocab_size
        self._weights = (
            weights["embedding" if config.tied_head else "head"],
            weights.get("screen") if screened else None,
        )
        self._input = np.zeros((ROWS_AT_ONCE, config.width), np.float32)

        def shortlist(x: Array, rows: Array, head: Array, screen: Array | None) -> tuple[Array, Array]:
            count = min(SHORTLIST, config.vocab_size)
            return ops.best_tokens(x, head, screen, rows, count=count, vocab_size=config.vocab_size)

        def all_logits(x: Array, rows: Array, head: Array, _: Array | None) -> Array:
            return ops.linear(x, head, Site(0, rows))

        self._shortlist, self._all_logits = (
            jax.jit(function).lower(self._input, np.int32(0), *self._weights).compile()
            for function in (shortlist, all_logits)
        )

    def score(self, hidden: np.ndarray, needs_all_logits: list[bool]) -> Iterator[Scores]:
        """One `Scores` for each row, computed as they are taken."""
        whole = np.array(needs_all_logits, bool)
        full = (
            Scores(logits[: self._vocab_size]) for (logits,) in self._map(self._all_logits, hidden[whole])
        )
        short = (Scores(logits, tokens) for tokens, logits in self._map(self._shortlist, hidden[~whole]))
        return (next(full if needs_all else short) for needs_all in needs_all_logits)

    def _map(self, program: Callable[..., Any], hidden: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        for first in range(0, len(hidden), ROWS_AT_ONCE):
            rows = min(ROWS_AT_ONCE, len(hidden) - first)
            self._input[:rows] = hidden[first : first + rows]
            results = jax.tree.leaves(program(self._input, np.int32(rows), *self._weights))
            yield from zip(*[np.asarray(result)[:rows] for result in results], strict=True)
