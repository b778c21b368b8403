"""The queue, and the rule that cuts it into batches. It keeps no clock: the caller says what time it is."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from deployments.router.jobs import Job, Ticket


@dataclass(frozen=True)
class BatchLimits:
    size: int
    wait_s: float
    tokens: int = 8192  # of prompts; a longer prompt travels alone


class Batcher:
    def __init__(self, limits: BatchLimits) -> None:
        self.limits = limits
        self._queue: OrderedDict[Job, None] = OrderedDict()
        self._tickets: Counter[Ticket] = Counter()

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def waiting_tickets(self) -> int:
        return len(self._tickets)

    @property
    def closes_at(self) -> float:
        """When the oldest job will have waited long enough. The queue must not be empty."""
        return next(iter(self._queue)).arrived + self.limits.wait_s

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._queue[job] = None
            self._tickets[job.ticket] += 1

    def discard(self, job: Job) -> None:
        if job in self._queue:
            del self._queue[job]
            self._tickets[job.ticket] -= 1
            if not self._tickets[job.ticket]:
                del self._tickets[job.ticket]

    def take(self, now: float, room: int, at_once: bool) -> list[Job]:
        """The oldest jobs, `room` at most, or none if their batch should stay open for more."""
        size = min(room, self.limits.size)
        batch: list[Job] = []
        tokens = 0
        for job in self._queue:
            tokens += len(job.request.prompt)
            if len(batch) == size or (batch and tokens > self.limits.tokens):
                break
            batch.append(job)
        full = len(batch) == size or tokens >= self.limits.tokens
        if not batch or not (full or at_once or now >= self.closes_at):
            return []
        for job in batch:
            self.discard(job)
        return batch
