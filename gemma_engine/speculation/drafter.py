"""What the engine asks of anything that guesses tokens."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from gemma_engine.types import Request, SequenceId


class DraftRequest(NamedTuple):
    request: Request
    tokens: "array[int]"  # all that are known, which a drafter may read but not change
    limit: int  # of guesses, 1 or more
    row_price: float  # of checking one guess: the tokens that plain steps would give in that time
    # For a drafter that reads the target's own work:
    last_hidden: np.ndarray | None = None  # the head's input from which the last token was drawn
    page_tables: tuple[memoryview, ...] = ()


class Drafter(Protocol):
    def propose(self, wanted: Mapping[SequenceId, DraftRequest]) -> dict[SequenceId, list[int]]:
        """Guesses for any of these sequences."""

    def forget(self, id: SequenceId) -> None:
        """That sequence has ended."""
