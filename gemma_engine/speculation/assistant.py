"""A drafter that was trained beside its target. It reads no prompt, so it costs the same at any length."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from jax import Array

from gemma_engine.execution.head import Head
from gemma_engine.execution.programs import aligned_zeros, compile_for
from gemma_engine.execution.runner import ModelRunner
from gemma_engine.layers import Architecture
from gemma_engine.layers.assistant import AssistantStep
from gemma_engine.layers.decoder import decoder_variables
from gemma_engine.layers.parameters import storage_of
from gemma_engine.loading.draft import MOST_DRAFTED_SEQUENCES
from gemma_engine.ops import Batch, Ops
from gemma_engine.speculation.drafter import DraftRequest
from gemma_engine.speculation.guesses import Guesses, as_the_target_draws, look_up_first
from gemma_engine.speculation.prompt_lookup import PromptLookup
from gemma_engine.types import SequenceId


@dataclass
class _Draft:
    known: int  # tokens, which its guesses follow
    state: np.ndarray  # from which the last of all those was drawn
    guesses: Guesses = field(default_factory=Guesses)


class Assistant:
    unused_bytes = 0  # it has no cache

    def __init__(
        self,
        architecture: Architecture,
        arrays: Mapping[str, Array],
        ops: Ops,
        head: Head,
        target: ModelRunner,
        cost: float,
    ) -> None:
        self._variables = decoder_variables(architecture, arrays)
        self._head = head
        self._target = target
        self._cost = cost
        self._states = aligned_zeros((MOST_DRAFTED_SEQUENCES, target.config.width), np.float32)
        self._page_tables = target.new_page_tables(MOST_DRAFTED_SEQUENCES)
        step = AssistantStep(architecture, target.config, ops, storage_of(arrays)).apply
        self._program = compile_for(step, *self._arguments([]), donate=5)
        self._lookup = PromptLookup()
        self._drafts: dict[SequenceId, _Draft] = {}

    def propose(self, wanted: Mapping[SequenceId, DraftRequest]) -> dict[SequenceId, list[int]]:
        found, others = look_up_first(self._lookup, wanted)
        going_on = drafted = [id for id in others if self._follow(id, wanted[id])][:MOST_DRAFTED_SEQUENCES]
        guesses = {id: self._drafts[id].guesses for id in drafted}
        while going_on := [id for id in going_on if guesses[id].is_worth_another(wanted[id], self._cost)]:
            self._step([(self._drafts[id], wanted[id]) for id in going_on])
        return found | {id: list(each.tokens) for id, each in guesses.items() if each.tokens}

    def forget(self, id: SequenceId) -> None:
        self._lookup.forget(id)
        self._drafts.pop(id, None)

    def _follow(self, id: SequenceId, wanted: DraftRequest) -> bool:
        """Take in the tokens that have come since its last guesses. False if the target has drawn none."""
        if wanted.last_hidden is None:
            return False
        draft = self._drafts.setdefault(id, _Draft(len(wanted.tokens), wanted.last_hidden))
        draft.guesses.settle(wanted.tokens[draft.known :])
        draft.known = len(wanted.tokens)
        draft.state = wanted.last_hidden
        return True

    def _step(self, rows: list[tuple[_Draft, DraftRequest]]) -> None:
        hidden, states, self._target.pages = self._program(*self._arguments(rows))
        requests = [
            as_the_target_draws(wanted.request, draft.known - 1 + len(draft.guesses.tokens))
            for draft, wanted in rows
        ]
        scored = self._head.score(np.asarray(hidden)[: len(rows)], requests)
        for (draft, _), state, scores in zip(rows, np.asarray(states), scored, strict=False):
            draft.state = state
            draft.guesses.add(scores, self._target.config.vocab_size)

    def _arguments(self, rows: list[tuple[_Draft, DraftRequest]]) -> tuple[object, ...]:
        columns = np.zeros((3, MOST_DRAFTED_SEQUENCES), np.int32)
        for slot, (draft, wanted) in enumerate(rows):
            columns[:, slot] = (draft.guesses.tokens or wanted.tokens)[-1], draft.known - 1, slot
            self._states[slot] = draft.state
            for tables, table in zip(self._page_tables, wanted.page_tables, strict=True):
                tables[slot, : len(table)] = table
        batch = Batch.of_columns(columns, num_rows=len(rows), num_outputs=len(rows))
        return (
            self._variables,
            batch,
            self._states,
            self._target.token_table,
            self._page_tables,
            self._target.pages,
        )
