"""A small model with the same tokenizer guesses, a token at a time, for all the sequences at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gemma_engine.cache.layout import CacheLayout
from gemma_engine.cache.manager import Admission, CacheManager
from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.execution.head import Head
from gemma_engine.execution.runner import ModelRunner
from gemma_engine.speculation.drafter import DraftRequest
from gemma_engine.speculation.guesses import Guesses, as_the_target_draws, look_up_first
from gemma_engine.speculation.prompt_lookup import PromptLookup
from gemma_engine.types import Chunk, EngineOptions, SequenceId


@dataclass(eq=False)
class _Draft:
    """The draft model's side of one sequence."""

    id: SequenceId
    cached: CachedTokens
    written: int  # tokens and guesses whose keys and values are in its pages
    guesses: Guesses = field(default_factory=Guesses)  # after `cached.tokens`


class DraftModel:
    def __init__(
        self,
        runner: ModelRunner,
        head: Head,
        layout: CacheLayout,
        options: EngineOptions,
        vocab_size: int,
        cost: float,
    ) -> None:
        self.cache = CacheManager(layout, options)
        self._runner = runner
        self._head = head
        self._context = layout.context
        self._options = options
        self._vocab_size = vocab_size  # that the two models share
        self._cost = cost
        self._lookup = PromptLookup()
        self._drafts: dict[SequenceId, _Draft] = {}

    def propose(self, wanted: Mapping[SequenceId, DraftRequest]) -> dict[SequenceId, list[int]]:
        found, others = look_up_first(self._lookup, wanted)
        others = others[: self._options.max_batch]
        going_on = drafts = [draft for id in others if (draft := self._follow(id, wanted[id]))]
        while going_on := [d for d in going_on if d.guesses.is_worth_another(wanted[d.id], self._cost)]:
            going_on = self._step(going_on, wanted)
        return found | {draft.id: list(draft.guesses.tokens) for draft in drafts if draft.guesses.tokens}

    @property
    def unused_bytes(self) -> int:
        return self.cache.unused_bytes

    def forget(self, id: SequenceId) -> None:
        self._lookup.forget(id)
        self._drop(id)

    def _drop(self, id: SequenceId) -> None:
        if draft := self._drafts.pop(id, None):
            self.cache.release(draft.cached)

    def _follow(self, id: SequenceId, wanted: DraftRequest) -> _Draft | None:
        """Take in the tokens that have come since its last guesses. None if it cannot guess for this one."""
        draft = self._drafts.get(id)
        tokens = wanted.tokens
        new = tokens[len(draft.cached.tokens) :] if draft else tokens
        if len(tokens) + wanted.limit > self._context or max(new, default=0) >= self._vocab_size:
            self._drop(id)
            return None
        if not draft:
            cached = CachedTokens(tokens, len(tokens) - 1, wanted.request.cache_scope)
            if self.cache.admit([cached]) is Admission.STARTED:
                self._drafts[id] = _Draft(id, cached, cached.computed)
            return self._drafts.get(id)
        right = draft.guesses.settle(new)
        draft.written = min(draft.written, len(draft.cached.tokens) + right, len(tokens) - 1)
        draft.cached.tokens.extend(new)
        self.cache.advance(draft.cached, draft.written)
        return draft

    def _step(self, drafts: list[_Draft], wanted: Mapping[SequenceId, DraftRequest]) -> list[_Draft]:
        """Gives those that got a guess. A long prompt is read a step at a time, so that it stalls nobody."""
        plan = []
        guessing = []
        budget = self._options.step_size
        for draft in sorted(drafts, key=lambda draft: len(draft.cached.tokens) - draft.written):
            start = draft.written
            known = draft.cached.tokens
            tokens = (*known[start : start + budget], *draft.guesses.tokens[-1:])[:budget]
            end = start + len(tokens)
            if tokens and self.cache.reserve(draft.cached, end):
                outputs = range(max(len(known), end) - 1, end)
                plan.append(Chunk(draft.id, start, tokens, outputs, self.cache.page_tables(draft.cached)))
                if outputs:
                    guessing.append(draft)
                draft.written = end
                budget -= len(tokens)
        if not plan:
            return []
        hidden = self._runner.run(tuple(plan)).hidden
        requests = [as_the_target_draws(wanted[draft.id].request, draft.written - 1) for draft in guessing]
        for draft, scores in zip(guessing, self._head.score(hidden, requests), strict=True):
            draft.guesses.add(scores, self._vocab_size)
        return guessing
