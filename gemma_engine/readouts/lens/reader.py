"""From blocks' outputs to columns. All the cells of a step, whoever asked, are rows of the same products."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from gemma_engine.model.head import ROWS_AT_ONCE, Head, Want
from gemma_engine.model.programs import aligned_zeros, compile_for
from gemma_engine.ops import Ops, Site
from gemma_engine.readouts.lens.transport import Transport
from gemma_engine.readouts.lens.words import word_tokens
from gemma_engine.sampling import Scores
from gemma_engine.spec import Cell, Column, ModelConfig, Watch
from gemma_engine.text import Tokenizer

_IDENTITY = -1


class Sighting(NamedTuple):
    watch: Watch
    position: int
    token: int


class LensReader:
    def __init__(
        self,
        config: ModelConfig,
        final_norm: Array,
        ops: Ops,
        head: Head,
        tokenizer: Tokenizer,
        transport: Transport | None,
    ) -> None:
        self._config, self._head, self._tokenizer = config, head, tokenizer
        self._slots = transport.slots if transport else {}
        self._input = aligned_zeros((ROWS_AT_ONCE, config.width), np.float32)
        self._weights = final_norm, jax.device_put(transport.stack) if transport else None

        def normalise(x: Array, weights: tuple[Array, Array], at: Site) -> Array:
            return ops.rms_norm(x, weights[0], Site(0, at.rows), eps=config.norm_eps)

        def carry_and_normalise(x: Array, weights: tuple[Array, Array], at: Site) -> Array:
            return normalise(ops.linear(x, weights[1], at), weights, at)

        example = self._input, self._weights, Site(0, 0)
        self._normalise = compile_for(normalise, *example)
        if transport:
            self._carry_and_normalise = compile_for(carry_and_normalise, *example)

    def read(self, sightings: Sequence[Sighting], states: np.ndarray) -> Iterator[Column]:
        """`states` has a row for each layer of each sighting."""
        slots = [
            self._slots.get(layer, _IDENTITY) if watch.jacobian else _IDENTITY
            for watch, *_ in sightings
            for layer in watch.layers
        ]
        hidden = self._head_inputs(states.copy(), np.array(slots))
        scored = self._head.score(hidden, [Want("all")] * len(hidden))
        for watch, position, token in sightings:
            cells = (self._cell(scores, watch) for scores in islice(scored, len(watch.layers)))
            yield Column(position, token, tuple(cells))

    def _head_inputs(self, states: np.ndarray, slots: np.ndarray) -> np.ndarray:
        for slot in np.unique(slots).tolist():
            program = self._normalise if slot == _IDENTITY else self._carry_and_normalise
            cells = np.flatnonzero(slots == slot)
            for some in np.split(cells, range(ROWS_AT_ONCE, len(cells), ROWS_AT_ONCE)):
                self._input[: len(some)] = states[some]
                states[some] = np.asarray(program(self._input, self._weights, Site(slot, len(some))))[
                    : len(some)
                ]
        return states

    def _cell(self, scores: Scores, watch: Watch) -> Cell:
        logits = scores.logits
        if watch.words_only:
            places, best = Scores(logits[self._words]).best(watch.top_k)
            tokens = self._words[places]
        else:
            tokens, best = scores.best(watch.top_k)
        probabilities = np.exp(best.astype(np.float64) - scores.log_total())
        ranks = (int(np.count_nonzero(logits > logits[list(forms)].max())) for forms in watch.pinned)
        return Cell(tuple(zip(tokens.tolist(), probabilities.tolist(), strict=True)), tuple(ranks))

    @cached_property
    def _words(self) -> np.ndarray:
        return word_tokens(self._tokenizer, self._config.vocab_size)
