"""From layers' outputs to columns. All the cells of a step, whoever asked, are rows of the same products."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice

import jax
import numpy as np
from jax import Array

from gemma_engine.execution.head import ROWS_AT_ONCE, Head, LogitsRequest
from gemma_engine.execution.programs import aligned_zeros, compile_for
from gemma_engine.lens.jacobians import Jacobians
from gemma_engine.lens.tap import Tap
from gemma_engine.lens.words import word_tokens
from gemma_engine.ops import Int, Ops
from gemma_engine.sampling import Draw, Scores
from gemma_engine.sampling.scores import best_of, exp
from gemma_engine.text import Tokenizer
from gemma_engine.types import Cell, Chunk, Column, ModelConfig, Watch

_IDENTITY = -1


class LensReader:
    def __init__(
        self,
        config: ModelConfig,
        final_norm: Array,
        ops: Ops,
        head: Head,
        tokenizer: Tokenizer,
        jacobians: Jacobians | None,
    ) -> None:
        self._config = config
        self._head = head
        self._tokenizer = tokenizer
        self._slots = jacobians.slots if jacobians else {}
        self._input = aligned_zeros((ROWS_AT_ONCE, config.width), np.float32)
        self._weights = final_norm, jax.device_put(jacobians.stack) if jacobians else None

        def normalise(x: Array, weights: tuple[Array, Array], slot: Int, rows: Int) -> Array:
            return ops.evaluate(ops.rms_norm(x, weights[0], 0, eps=config.norm_eps), rows)

        def project_and_normalise(x: Array, weights: tuple[Array, Array], slot: Int, rows: Int) -> Array:
            return normalise(ops.linear(x, weights[1], slot, rows), weights, slot, rows)

        example = self._input, self._weights, 0, 0
        self._normalise = compile_for(normalise, *example)
        if jacobians:
            self._project_and_normalise = compile_for(project_and_normalise, *example)

    def read(self, tapped: Sequence[tuple[Chunk, Tap]], states: np.ndarray) -> None:
        """Give each tap its columns. `states` is what a step captured with the hooks of these chunks."""
        watched = [
            (tap, tap.watch, position, chunk.token_at(position))
            for chunk, tap in tapped
            if tap.watch and chunk.hooks
            for position in chunk.hooks.captured_positions
        ]
        slots = [
            self._slots.get(layer, _IDENTITY) if watch.jacobian else _IDENTITY
            for _, watch, *_ in watched
            for layer in watch.layers
        ]
        hidden = self._head_inputs(states.copy(), np.array(slots))
        draws = (Draw(alternatives=watch.top_k) for _, watch, *_ in watched for _ in watch.layers)
        scored = self._head.score(hidden, [LogitsRequest("all", draw) for draw in draws])
        for tap, watch, position, token in watched:
            cells = (self._cell(scores, watch) for scores in islice(scored, len(watch.layers)))
            tap.add(Column(position, token, tuple(cells)))

    def _head_inputs(self, states: np.ndarray, slots: np.ndarray) -> np.ndarray:
        for slot in np.unique(slots).tolist():
            program = self._normalise if slot == _IDENTITY else self._project_and_normalise
            cells = np.flatnonzero(slots == slot)
            for some in np.split(cells, range(ROWS_AT_ONCE, len(cells), ROWS_AT_ONCE)):
                self._input[: len(some)] = states[some]
                normalised = program(self._input, self._weights, slot, len(some))
                states[some] = np.asarray(normalised)[: len(some)]
        return states

    def _cell(self, scores: Scores, watch: Watch) -> Cell:
        logits = scores.logits
        tokens = list(scores.alternatives) if scores.is_finite else []
        if watch.words_only and tokens:
            tokens = self._words[best_of(logits[self._words], watch.top_k)].tolist()
        probabilities = [exp(logit - scores.log_total) for logit in logits[tokens].tolist()]
        ranks = (int(np.count_nonzero(logits > logits[list(forms)].max())) for forms in watch.pinned)
        return Cell(tuple(zip(tokens, probabilities, strict=True)), tuple(ranks))

    @cached_property
    def _words(self) -> np.ndarray:
        return word_tokens(self._tokenizer, self._config.vocab_size)
