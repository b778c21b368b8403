"""Notices that a reply has begun to repeat itself."""

from typing import NamedTuple

import numpy as np

LONGEST_PATTERN = 1024


class LoopRule(NamedTuple):
    """A loop is a pattern of tokens that has come `repeats` times in a row, and has filled `tokens`."""

    shortest: int = 1
    longest: int = 512
    repeats: int = 4
    tokens: int = 512  # so that a rule of dashes, or a row of zeros, is not yet a loop


class LoopDetector:
    def __init__(self, rule: LoopRule) -> None:
        sizes = np.arange(rule.shortest, rule.longest + 1)
        self._shortest = rule.shortest
        self._recent = np.full(rule.longest, -1)  # the latest first
        # For each size of pattern: how many of the last tokens equal the one that far before them.
        self._matches = np.zeros_like(sizes)
        self._needed = np.maximum(sizes * rule.repeats, rule.tokens) - sizes

    def push(self, token: int) -> bool:
        """Whether the reply is a loop with this token."""
        self._matches = (self._matches + 1) * (self._recent[self._shortest - 1 :] == token)
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._matches >= self._needed).any())
