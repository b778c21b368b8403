"""A client's work while it is inside the router."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gemma_engine.types import Request, TokenEvent

PREFIX_BLOCK = 64  # tokens: the grain at which the router remembers which replica has read what
BYTES_PER_TOKEN = 40  # in a tuple
TYPICAL_REPLY = 512  # a chat's `max_tokens` is often the whole context, which says nothing of its length


@dataclass(eq=False)
class Job:
    """One sequence, from the queue to its last token. Its request and tokens are all that resuming needs."""

    request: Request
    ticket: Ticket
    index: int  # among the ticket's jobs
    generated: list[int] = field(default_factory=list)
    attempts: int = 0
    crashes: int = 0  # replicas lost while they held it, since it last made headway: see `suspects`
    cleared_at: int = 0  # the length of reply that counts as headway
    unread: int = 0  # tokens that its present replica must read before it says anything
    last_event_at: float | None = None

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= 2

    @property
    def runs_alone(self) -> bool:
        return self.crashes >= 3

    @property
    def outstanding_tokens(self) -> int:
        return self.unread + min(TYPICAL_REPLY, self.request.max_tokens - len(self.generated))

    @cached_property
    def prefixes(self) -> list[int]:
        """A hash of the prompt up to the end of each whole block."""
        prompt = self.request.prompt
        hashes = [hash(self.request.adapter)]
        digests = {span.start // PREFIX_BLOCK: span.digest for span in self.request.spans}
        for block in range(len(prompt) // PREFIX_BLOCK):
            tokens = prompt[block * PREFIX_BLOCK : (block + 1) * PREFIX_BLOCK]
            hashes.append(hash((hashes[-1], tokens, digests.get(block))))
        return hashes[1:]

    @cached_property
    def size(self) -> int:
        """What it takes to hold, in tokens."""
        pixel_bytes = sum(len(view.pixels) for view in self.request.media.values())
        return len(self.request.prompt) + pixel_bytes // BYTES_PER_TOKEN

    def next_attempt(self) -> Request:
        """Each attempt has its own id: an unreachable replica may not be dead, and may yet be heard from."""
        request = self.request
        ticket = self.ticket
        self.attempts += 1
        return replace(
            request,
            id=request.id if self.attempts == 1 else f"{request.id}.{self.attempts}",
            generated=tuple(self.generated),
            # Resumed work, then a request's first sequence, then its others.
            priority=0 if self.crashes else 1 + (ticket.running > 0),
            flex=ticket.flex,
        )


class Ticket:
    """The sequences of one HTTP request, which are admitted together and answered together."""

    def __init__(self, requests: Sequence[Request], now: float, name: str = "", flex: bool = False) -> None:
        self.jobs = [Job(request, self, index) for index, request in enumerate(requests)]
        self.adapter = requests[0].adapter
        self.arrived = now
        self.name = name  # for logs
        self.flex = flex  # yields to requests that are not
        self.running = 0  # jobs that replicas hold
        self.tokenizer = ""  # the digest of the one that made the prompts
        self.fingerprint: str | None = None  # of its first replica; any other must have the same
        self.untaken_tokens = 0
        self._events: list[tuple[int, TokenEvent]] = []
        self._failure: Exception | None = None
        self._changed = asyncio.Event()

    def deliver(self, job: Job, event: TokenEvent) -> None:
        if job.generated:
            event.cached_tokens = 0  # usage tells of the first attempt
        job.generated += event.tokens
        job.unread = 0
        self.untaken_tokens += len(event.tokens) + len(event.prompt_logprobs) + len(event.columns)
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
        events = self._events
        self._events = []
        self.untaken_tokens = 0
        return events
