"""Closes a thought at its budget. What is allowed next follows from the request and its tokens alone."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gemma_engine.text import Tokenizer
from gemma_engine.text.thoughts import leaves_thought_open
from gemma_engine.types import Request


class _State(NamedTuple):
    is_open: bool
    label_left: int  # tokens that follow the opening marker, and are not yet thinking
    tokens_left: int
    last: int


class ThinkingBudget:
    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        syntax = tokenizer.thoughts
        assert syntax and request.thinking_budget is not None
        self._tokenizer = tokenizer
        self._open = tokenizer.special_id(syntax.open)
        self._close = tokenizer.special_id(syntax.close)
        self._newline = tokenizer.encode("\n")[-1]
        self._label_tokens = len(tokenizer.encode(syntax.label))
        is_open = leaves_thought_open(tokenizer, request.prompt)
        self._state = _State(is_open, 0, request.thinking_budget, request.prompt[-1])
        for token in request.generated:
            self.advance(token)

    def advance(self, token: int) -> None:
        self._state = self._after(self._state, [token])

    def narrow(self, allowed: np.ndarray, drafts: Iterable[int]) -> np.ndarray:
        """Of the tokens that are `allowed` after these drafts, as bits, those that the budget leaves."""
        state = self._after(self._state, drafts)
        if state.tokens_left > 0 or state.label_left > 0:
            return allowed
        if not state.is_open:
            return _without(allowed, self._open) if state.tokens_left < 0 else allowed
        # A thought ends with a line. A grammar may first want the rest of a character.
        is_line_ended = self._tokenizer.token_bytes(state.last).endswith(b"\n")
        forced = allowed ^ _without(allowed, self._close if is_line_ended else self._newline)
        return forced if forced.any() else allowed

    def _after(self, state: _State, tokens: Iterable[int]) -> _State:
        """Closing a spent thought takes `tokens_left` below 0, after which no other may open."""
        is_open, label_left, tokens_left, last = state
        for last in tokens:
            if last == self._open and not is_open:
                is_open = True
                label_left = self._label_tokens
            elif last == self._close:
                is_open = False
                label_left = 0
                tokens_left -= tokens_left == 0
            elif label_left:
                label_left -= 1
            elif is_open:
                tokens_left -= 1
        return _State(is_open, label_left, tokens_left, last)


def _without(allowed: np.ndarray, token: int) -> np.ndarray:
    rest = allowed.copy()
    rest[token // 16] &= ~np.uint16(1 << token % 16)
    return rest
