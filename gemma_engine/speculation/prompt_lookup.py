"""Prompt lookup: guess that a sequence goes on as it did the last time it ended this way."""

from array import array
from collections.abc import Mapping

from gemma_engine.speculation.drafter import DraftRequest
from gemma_engine.types import SequenceId

DRAFTS_BY_MATCH = ((3, 2), (6, 4), (12, 7))  # the longer the match, the bolder the guess


class PromptLookup:
    def propose(self, wanted: Mapping[SequenceId, DraftRequest]) -> dict[SequenceId, list[int]]:
        return {id: look_up(each.tokens, each.limit) for id, each in wanted.items()}

    def forget(self, id: SequenceId) -> None:
        pass


def look_up(tokens: "array[int]", limit: int) -> list[int]:
    source = count = 0
    text = tokens.tobytes()
    width = tokens.itemsize
    for match, drafts in DRAFTS_BY_MATCH:
        ending = text[-match * width :]
        found = text.rfind(ending, 0, len(text) - width)
        while found > 0 and found % width:  # equal bytes, but across token boundaries
            found = text.rfind(ending, 0, found + len(ending) - 1)
        if found < 0:
            break
        source = found // width + match
        count = drafts
    period = len(tokens) - source
    return [tokens[source + i % period] for i in range(min(count, limit))]
