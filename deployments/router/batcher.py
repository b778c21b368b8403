"""The queue: whose turn it is, and when a batch closes. It keeps no clock: the caller says the time."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from deployments.router.jobs import Job, Ticket


@dataclass(frozen=True)
class BatchLimits:
    size: int
    wait_s: float
    tokens: int = 8192  # of prompts; a longer prompt travels alone

    def split(self, jobs: Iterable[Job]) -> Iterator[list[Job]]:
        batch: list[Job] = []
        tokens = 0
        for job in jobs:
            tokens += job.size
            if batch and (len(batch) == self.size or tokens > self.tokens):
                yield batch
                batch = []
                tokens = job.size
            batch.append(job)
        if batch:
            yield batch


class Batcher:
    def __init__(self, limits: BatchLimits) -> None:
        self.limits = limits
        # What waits in each tier (flex or not), resumed jobs aside.
        self.tickets: Counter[bool] = Counter()
        self.tokens: Counter[bool] = Counter()  # that are not cached
        self.bytes: Counter[bool] = Counter()
        self._resumed: dict[Job, None] = {}
        self._queues: dict[Ticket, OrderedDict[Job, None]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count + len(self._resumed)

    def add(self, job: Job) -> None:
        """A job that has run before goes ahead of its ticket's others."""
        if job.ticket not in self._queues:
            self._queues[job.ticket] = OrderedDict()
            self.tickets[job.ticket.flex] += 1
        self._queues[job.ticket][job] = None
        self._queues[job.ticket].move_to_end(job, last=not job.attempts)
        self._tally(job, +1)

    def resume(self, job: Job) -> None:
        """Ahead of everything, and outside every bound."""
        self._resumed[job] = None

    def discard(self, job: Job) -> None:
        self._resumed.pop(job, None)
        if (queue := self._queues.get(job.ticket)) and job in queue:
            del queue[job]
            self._tally(job, -1)
            if not queue:
                del self._queues[job.ticket]
                self.tickets[job.ticket.flex] -= 1

    def closes_at(self, room: int) -> float:
        """When the waiting jobs should go to replicas that have this much room, and other work meanwhile."""
        full = len(self) >= min(room, self.limits.size) or self.tokens.total() >= self.limits.tokens
        if full or self._resumed or not self._queues:
            return 0
        return min(ticket.arrived for ticket in self._queues) + self.limits.wait_s

    def in_turn(self) -> Iterator[Job]:
        """Resumed jobs; then by tier, one at a time from the ticket that has the fewest running.

        The caller discards each job that it places. A ticket whose job it leaves is passed over.
        """
        yield from (job for job in list(self._resumed) if job in self._resumed)
        turns = [(t.flex, t.running, t.arrived, order, t) for order, t in enumerate(self._queues)]
        heapq.heapify(turns)
        while turns:
            flex, running, arrived, order, ticket = heapq.heappop(turns)
            if queue := self._queues.get(ticket):
                yield (job := next(iter(queue)))
                if job not in queue:
                    heapq.heappush(turns, (flex, running + 1, arrived, order, ticket))

    def _tally(self, job: Job, change: int) -> None:
        self._count += change
        self.tokens[job.ticket.flex] += change * job.queued_tokens
        self.bytes[job.ticket.flex] += change * job.held_bytes
