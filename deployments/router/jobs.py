"""A client's work while it is inside the router."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from deployments.router.errors import RouterError
from deployments.router.parcels import Parcel, ParcelName, parcels_of
from gemma_engine.cache.prefix import marks_of
from gemma_engine.loading.memory_plan import PROMPT_BYTES_PER_TOKEN
from gemma_engine.types import PromptProgress, Request, TokenEvent

BYTES_PER_LOGPROB = 200
MATCHER_BYTES_PER_CHARACTER = 48  # of a grammar, once it is compiled: 14 to 58 were measured
TYPICAL_REPLY = 512  # a chat's `max_tokens` is often the whole context, which says nothing of its length


class Client:
    """Whoever sent one HTTP request. It is told what becomes of that, even while it reads nothing."""

    request_id = ""
    key_name = ""

    def on_event(self, job: Job, event: TokenEvent) -> None:
        """Before the job has it. A `RouterError` fails the request."""

    def on_failure(self, error: RouterError) -> None:
        pass


NOBODY = Client()


class Lane(NamedTuple):
    """One key's requests in one tier."""

    flex: bool
    key_name: str


@dataclass(eq=False)
class Job:
    """One sequence, from the queue to its last token. Its request and tokens are all that resuming needs."""

    request: Request
    ticket: Ticket
    index: int  # among the ticket's jobs
    marks: list[int]  # they name the prefixes of its prompt, as the replicas do
    generated: list[int] = field(default_factory=list)
    attempts: int = 0
    resumed_from: int = 0  # the length of its reply when its present attempt began
    crashes: int = 0  # replicas lost while they held it, since it last made headway: see `suspects`
    cleared_at: int = 0  # the length of reply that counts as headway
    queued_tokens: int = field(init=False)  # of its prompt, those that no replica had cached when it came
    unread: int = 0  # tokens that its present replica must read before it says anything
    progress: PromptProgress | None = None  # the latest, of any attempt
    last_event_at: float | None = None

    def __post_init__(self) -> None:
        self.queued_tokens = len(self.request.prompt)

    @property
    def owner(self) -> str:
        return self.ticket.lane.key_name

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= 2

    @property
    def runs_alone(self) -> bool:
        return self.crashes >= 3

    @property
    def outstanding_tokens(self) -> int:
        return self.unread + min(TYPICAL_REPLY, self.request.max_tokens - len(self.generated))

    @property
    def num_computed(self) -> int:
        """By its latest attempt, as far as the router has heard."""
        if self.generated:
            return len(self.request.prompt) + len(self.generated) - 1
        return self.progress.processed if self.progress else 0

    @property
    def num_read(self) -> int:
        """Of its prompt."""
        length = len(self.request.prompt)
        return length if self.last_event_at else min(length, self.num_computed)

    @property
    def repeats_prompt(self) -> bool:
        """Of the job before it, as a request's further choices do."""
        return self.index > 0 and self.request.prompt is self.ticket.jobs[self.index - 1].request.prompt

    @cached_property
    def parcels(self) -> dict[ParcelName, Parcel]:
        first = self.ticket.jobs[0]
        shares_media = self is not first and self.request.media is first.request.media
        return first.parcels if shares_media else parcels_of(self.request)

    @cached_property
    def replica_bytes(self) -> int:
        """What a replica keeps for it, besides its pages and parcels."""
        request = self.request
        prompts = sum(request.prompt_lengths) * PROMPT_BYTES_PER_TOKEN
        matcher = len(request.grammar or "") * MATCHER_BYTES_PER_CHARACTER
        return prompts + matcher + scores_bytes(request)

    def next_attempt(self) -> Request:
        """Each attempt has its own id: an unreachable replica may not be dead, and may yet be heard from."""
        request = self.request
        ticket = self.ticket
        self.attempts += 1
        self.resumed_from = len(self.generated)
        return replace(
            request,
            id=request.id if self.attempts == 1 else f"{request.id}.{self.attempts}",
            generated=tuple(self.generated),
            # Resumed work, then a request's first sequence, then its others.
            priority=0 if self.crashes else 1 + (ticket.running > 0),
            flex=ticket.flex,
            owner=self.owner,
            media={},  # which travel as its parcels
        )


def scores_bytes(request: Request) -> int:
    """Of its prompt's logprobs, which come all at once."""
    count = len(request.prompt) * (1 + (request.logprobs or 0)) if request.prompt_logprobs else 0
    return count * BYTES_PER_LOGPROB


def marks_for(requests: Sequence[Request]) -> list[list[int]]:
    """Of each. This hashes every prompt, so those of a large request are best made on another thread."""
    marks: list[list[int]] = []
    for index, request in enumerate(requests):
        repeats_prompt = index > 0 and request.prompt is requests[index - 1].prompt
        marks.append(marks[-1] if repeats_prompt else marks_of(request))
    return marks


class Ticket:
    """The sequences of one HTTP request, which are admitted together and answered together."""

    def __init__(
        self,
        requests: Sequence[Request],
        now: float,
        client: Client = NOBODY,
        flex: bool = False,
        marks: Sequence[list[int]] = (),
    ) -> None:
        marks = marks or marks_for(requests)
        self.jobs = [Job(request, self, index, marks[index]) for index, request in enumerate(requests)]
        self.adapter = requests[0].adapter
        self.arrived = now
        self.client = client
        self.flex = flex  # yields to requests that are not
        self.lane = Lane(flex, client.key_name)
        self.running = 0  # jobs that replicas hold
        self.tokenizer = ""  # the digest of the one that made the prompts
        self.fingerprint: str | None = None  # of its first replica; any other must have the same
        self.untaken_tokens = 0
        self.wants_progress = False
        self._progress: dict[int, PromptProgress] = {}  # not yet taken, by the index of its sequence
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

    def report(self, job: Job, progress: PromptProgress) -> None:
        job.progress = progress
        job.unread = progress.total - progress.processed
        if self.wants_progress and not job.generated:  # a reply that has begun hides its failovers
            self._progress[job.index] = progress
            self._changed.set()

    def take_progress(self) -> dict[int, PromptProgress]:
        progress = self._progress
        self._progress = {}
        return progress

    def fail(self, error: Exception) -> None:
        self._failure = error
        self._changed.set()

    async def receive(self) -> list[tuple[int, TokenEvent]]:
        """Wait for events or wanted progress. Takes all the events, each with its sequence's index."""
        while not (self._events or self._progress):
            if self._failure:
                raise self._failure
            self._changed.clear()
            await self._changed.wait()
        events = self._events
        self._events = []
        self.untaken_tokens = 0
        return events
