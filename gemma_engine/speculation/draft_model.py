"""A small model with the same tokenizer guesses, a token at a time, for all the sequences at once.

It goes on for as long as one more guess is likely to save more time than it takes. That depends on how sure
it is of its guesses so far, and on how often its last ones were right.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from gemma_engine.cache.layout import CacheLayout
from gemma_engine.cache.manager import CacheManager
from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.execution.head import Head, LogitsRequest
from gemma_engine.execution.runner import ModelRunner
from gemma_engine.sampling import Draw, uniform
from gemma_engine.speculation.drafter import DraftRequest
from gemma_engine.speculation.prompt_lookup import look_up
from gemma_engine.types import Chunk, EngineOptions, Request, SequenceId

FIRST_TRUST = 0.7  # before a sequence has shown how well it is guessed
MEMORY = 0.9  # the weight of the past in that trust
RECOVERY = 0.005  # of trust, at each step without guesses, so that a sequence is tried again
CONFIDENT_LOOKUP = 4  # guesses: so many come only from a match that is more telling than the model


@dataclass(eq=False)
class _Draft:
    """The draft model's side of one sequence."""

    id: SequenceId
    cached: CachedTokens
    written: int  # tokens and guesses whose keys and values are in its pages
    trust: float = FIRST_TRUST  # the share of first guesses that have lately been right
    guesses: list[int] = field(default_factory=list)  # after `cached.tokens`
    certainty: float = 1.0  # that all of those are right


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
        """`cost` is the time of one guess, as a share of the time that a token takes with drafts."""
        self.cache = CacheManager(layout, options)
        self._runner, self._head = runner, head
        self._context, self._options = layout.context, options
        self._vocab_size = vocab_size  # that the two models share
        self._cost = cost
        self._drafts: dict[SequenceId, _Draft] = {}

    def propose(self, wanted: Mapping[SequenceId, DraftRequest]) -> dict[SequenceId, list[int]]:
        found = {id: look_up(each.tokens, each.limit) for id, each in wanted.items()}
        others = [id for id in wanted if len(found[id]) < CONFIDENT_LOOKUP][: self._options.max_batch]
        going_on = drafts = [draft for id in others if (draft := self._follow(id, wanted[id]))]
        while going_on := [each for each in going_on if self._is_worth_another(each, wanted[each.id].limit)]:
            going_on = self._step(going_on, wanted)
        return found | {draft.id: list(draft.guesses) for draft in drafts if draft.guesses}

    def forget(self, id: SequenceId) -> None:
        if draft := self._drafts.pop(id, None):
            self.cache.release(draft.cached)

    def _follow(self, id: SequenceId, wanted: DraftRequest) -> _Draft | None:
        """Take in the tokens that have come since its last guesses. None if it cannot guess for this one."""
        draft, tokens = self._drafts.get(id), wanted.tokens
        new = tokens[len(draft.cached.tokens) :] if draft else tokens
        if len(tokens) + wanted.limit > self._context or max(new, default=0) >= self._vocab_size:
            self.forget(id)
            return None
        if not draft:
            cached = CachedTokens(tokens, len(tokens) - 1, wanted.request.cache_scope)
            if self.cache.admit(cached, self.cache.cached_pages(cached)):
                self._drafts[id] = _Draft(id, cached, cached.computed)
            return self._drafts.get(id)
        right = sum(takewhile(bool, map(operator.eq, draft.guesses, new)))
        if draft.guesses and new:
            draft.trust = MEMORY * draft.trust + (1 - MEMORY) * (right > 0)
        else:
            draft.trust = min(1, draft.trust + RECOVERY)
        draft.written = min(draft.written, len(draft.cached.tokens) + right, len(tokens) - 1)
        draft.cached.tokens.extend(new)
        self.cache.advance(draft.cached, draft.written)
        draft.guesses, draft.certainty = [], 1.0
        return draft

    def _is_worth_another(self, draft: _Draft, limit: int) -> bool:
        return len(draft.guesses) < limit and draft.certainty * draft.trust > self._cost

    def _step(self, drafts: list[_Draft], wanted: Mapping[SequenceId, DraftRequest]) -> list[_Draft]:
        """Gives those that got a guess. A long prompt is read a step at a time, so that it stalls nobody."""
        plan, guessing, budget = [], [], self._options.step_tokens
        for draft in sorted(drafts, key=lambda draft: len(draft.cached.tokens) - draft.written):
            start, known = draft.written, draft.cached.tokens
            tokens = (*known[start : start + budget], *draft.guesses[-1:])[:budget]
            end = start + len(tokens)
            if tokens and self.cache.reserve(draft.cached, end):
                outputs = range(max(len(known), end) - 1, end)
                plan.append(Chunk(draft.id, start, tokens, outputs, self.cache.page_tables(draft.cached)))
                guessing += [draft] * len(outputs)
                draft.written, budget = end, budget - len(tokens)
        if not plan:
            return []
        hidden = self._runner.run(tuple(plan)).hidden
        requests = [_as_the_target_draws(wanted[draft.id].request, draft.written - 1) for draft in guessing]
        for draft, scores in zip(guessing, self._head.score(hidden, requests), strict=True):
            is_usable = scores.is_finite and scores.token < self._vocab_size
            draft.guesses += [scores.token] * is_usable
            draft.certainty *= scores.probability if is_usable else 0
        return guessing


def _as_the_target_draws(request: Request, position: int) -> LogitsRequest:
    """With the same chance, two like distributions often give the same token."""
    return LogitsRequest("best", Draw(request.sampling, uniform(request.seed, position)))
