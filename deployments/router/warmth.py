"""Which prefixes one replica has cached: those that it last reported, and any that it was sent since."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from deployments.router.link import ReplicaLink
from gemma_engine.cache.sections import tokens_in

REPORT_PERIOD_S = 2.0


class Warmth:
    def __init__(self) -> None:
        self._marks: set[int] = set()
        self._unreported: set[int] = set()  # that the coming report may be too early for

    @property
    def num_tokens(self) -> int:
        return tokens_in(len(self._marks))

    def cached_tokens(self, marks: Sequence[int]) -> int:
        """Of a prompt with these marks. With windows, a hit needs only its last, so there may be gaps."""
        return tokens_in(next((n for n in range(len(marks), 0, -1) if marks[n - 1] in self._marks), 0))

    def expect(self, marks: Sequence[int]) -> None:
        self._marks.update(marks)
        self._unreported.update(marks)

    async def follow(self, link: ReplicaLink, running_marks: Callable[[], Iterable[int]]) -> None:
        """For ever. Only so can a router learn of evictions, and of prompts that it did not send."""
        while True:
            self._unreported = set(running_marks())
            with suppress(Exception):  # its stream tells whether the replica is lost
                reported = await link.cached_marks()
                self._marks = reported | self._unreported
            await asyncio.sleep(REPORT_PERIOD_S)
