"""A client's work while it is inside the router."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from gemma_engine.spec import Request, TokenEvent


class QueueFullError(Exception):
    """Too many requests are waiting already."""


class UnavailableError(Exception):
    """The model cannot serve this request now, through no fault of the request."""


@dataclass(eq=False)
class Job:
    """One sequence, from the queue to its last token."""

    request: Request
    ticket: Ticket
    index: int  # among the ticket's jobs
    arrived: float
    generated: list[int] = field(default_factory=list)

    @property
    def outstanding_tokens(self) -> int:
        """The most that a replica may still have to compute for this job."""
        unread = 0 if self.generated else len(self.request.prompt)
        return unread + self.request.max_tokens - len(self.generated)


class Ticket:
    """The sequences of one HTTP request, which are admitted together and answered together."""

    def __init__(self, requests: Sequence[Request], now: float) -> None:
        self.jobs = [Job(request, self, index, now) for index, request in enumerate(requests)]
        self._events: list[tuple[int, TokenEvent]] = []
        self._failure: Exception | None = None
        self._changed = asyncio.Event()

    def deliver(self, job: Job, event: TokenEvent) -> None:
        job.generated += event.tokens
        self._events.append((job.index, event))
        self._changed.set()

    def fail(self, error: Exception) -> None:
        self._failure = error
        self._changed.set()

    async def receive(self) -> list[tuple[int, TokenEvent]]:
        """Wait for events, and take all that have come, each with the index of its sequence."""
        while not self._events:
            if self._failure:
                raise self._failure
            self._changed.clear()
            await self._changed.wait()
        events, self._events = self._events, []
        return events
