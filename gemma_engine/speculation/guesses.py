"""When a model should stop guessing.

It goes on for as long as one more guess is likely to save more time than it takes. That depends on how sure
it is of its guesses so far, and on how often its last ones were right.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from gemma_engine.execution.head import LogitsRequest
from gemma_engine.sampling import Draw, Scores, uniform
from gemma_engine.speculation.drafter import DraftRequest
from gemma_engine.speculation.prompt_lookup import PromptLookup
from gemma_engine.types import Request, SequenceId

FIRST_TRUST = 0.7  # before a sequence has shown how well it is guessed
MEMORY = 0.9  # the weight of the past in that trust
RECOVERY = 0.005  # of trust, at each step without guesses, so that a sequence is tried again
CONFIDENT_LOOKUP = 4  # guesses: so many come only from a match that is more telling than the model


@dataclass
class Guesses:
    """At one sequence's next tokens."""

    tokens: list[int] = field(default_factory=list)
    certainty: float = 1.0  # that all of those are right
    trust: float = FIRST_TRUST  # the share of first guesses that have lately been right

    def settle(self, actual: Sequence[int]) -> int:
        """Start again, now that these tokens have come. Gives how many were guessed."""
        right = sum(takewhile(bool, map(operator.eq, self.tokens, actual)))
        if self.tokens and actual:
            self.trust = MEMORY * self.trust + (1 - MEMORY) * (right > 0)
        else:
            self.trust = min(1, self.trust + RECOVERY)
        self.tokens = []
        self.certainty = 1.0
        return right

    def add(self, scores: Scores, vocab_size: int) -> None:
        if scores.is_finite and scores.token < vocab_size:
            self.tokens.append(scores.token)
            self.certainty *= scores.probability
        else:
            self.certainty = 0

    def is_worth_another(self, wanted: DraftRequest, cost: float) -> bool:
        """`cost` is the time of making one guess, as a share of the time that a token takes with drafts."""
        return len(self.tokens) < wanted.limit and self.certainty * self.trust > cost + wanted.row_price


def look_up_first(
    lookup: PromptLookup,
    wanted: Mapping[SequenceId, DraftRequest],
) -> tuple[dict[SequenceId, list[int]], list[SequenceId]]:
    """What the sequences' own text suggests, and those for which a model may do better."""
    found = lookup.propose(wanted)
    return found, [id for id in wanted if len(found[id]) < CONFIDENT_LOOKUP]


def as_the_target_draws(request: Request, position: int) -> LogitsRequest:
    """With the same chance, two like distributions often give the same token."""
    return LogitsRequest("best", Draw(request.sampling, uniform(request.seed, position)))
