"""Prompt lookup: guess that a sequence goes on as it did the last time it ended this way.

How far a match can be trusted depends on the text: far in code that is being copied, and hardly at all in a
table whose rows begin alike. So each sequence keeps a record. A guess is judged even if it was not worth
checking, which lets a sequence earn back its trust at no cost.
"""

import bisect
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gemma_engine.speculation.drafter import DraftRequest
from gemma_engine.types import SequenceId

MATCH_LENGTHS = (3, 6, 12)  # the shortest of each class of match
FIRST_TRUSTS = (0.4, 0.7, 0.9)  # the chance that the token after such a match is right, until a record says
MEMORY = 0.8  # the weight of the past in that chance


class Match(NamedTuple):
    length: int  # at least
    continuation: list[int]


@dataclass
class _Record:
    trusts: list[float] = field(default_factory=lambda: list(FIRST_TRUSTS))
    match: Match | None = None  # the latest
    known: int = 0  # tokens, which that match ends

    def judge(self, tokens: Sequence[int]) -> None:
        """Against those that have come since the latest match."""
        if not self.match:
            return
        pairs = zip(self.match.continuation, tokens[self.known :], strict=False)
        for length, (guess, token) in enumerate(pairs, self.match.length):
            kind = _class_of(length)
            self.trusts[kind] = MEMORY * self.trusts[kind] + (1 - MEMORY) * (guess == token)
            if guess != token:
                return

    def worth_checking(self, row_price: float) -> list[int]:
        """A row delays all the tokens that its step gives, so each further guess must be the likelier."""
        if not self.match:
            return []
        guesses = []
        chance = 1.0  # that all so far are right
        expected_tokens = 1.0
        for length, guess in enumerate(self.match.continuation, self.match.length):
            chance *= self.trusts[_class_of(length)]
            if chance <= row_price * expected_tokens:
                break
            guesses.append(guess)
            expected_tokens += chance
        return guesses


class PromptLookup:
    def __init__(self) -> None:
        self._records: dict[SequenceId, _Record] = {}

    def propose(self, wanted: Mapping[SequenceId, DraftRequest]) -> dict[SequenceId, list[int]]:
        proposals = {}
        for id, each in wanted.items():
            record = self._records.setdefault(id, _Record())
            record.judge(each.tokens)
            record.match = look_up(each.tokens, each.limit)
            record.known = len(each.tokens)
            proposals[id] = record.worth_checking(each.row_price)
        return proposals

    def forget(self, id: SequenceId) -> None:
        self._records.pop(id, None)


def look_up(tokens: "array[int]", limit: int) -> Match | None:
    """The latest earlier place that ends as the tokens do, in the longest class of match that there is."""
    text = tokens.tobytes()
    width = tokens.itemsize
    match = None
    for length in MATCH_LENGTHS:
        ending = text[-length * width :]
        found = text.rfind(ending, 0, len(text) - width)
        while found > 0 and found % width:  # equal bytes, but across token boundaries
            found = text.rfind(ending, 0, found + len(ending) - 1)
        if found < 0:
            break
        source = found // width + length
        period = len(tokens) - source
        match = Match(length, [tokens[source + index % period] for index in range(limit)])
    return match


def _class_of(length: int) -> int:
    return bisect.bisect(MATCH_LENGTHS, length) - 1
