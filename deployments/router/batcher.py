"""The queue: whose turn it is, and when a batch closes. It keeps no clock: the caller says the time."""

import bisect
import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from deployments.router.jobs import Job, Lane, Ticket
from gemma_engine.core.turns import Turns


@dataclass(frozen=True)
class BatchLimits:
    size: int
    wait_s: float
    tokens: int = 8192  # of its prompts, besides the oldest

    def choose(self, lengths: Sequence[int]) -> list[int]:
        """The numbers of the prompts that go in the next call, of those that wait for one, oldest first.

        The shortest go, so that they pass long ones. So does the oldest, or they could keep it for ever.
        """
        shortest = heapq.nsmallest(self.size - 1, range(1, len(lengths)), key=lengths.__getitem__)
        totals = list(accumulate(lengths[number] for number in shortest))
        return [0, *sorted(shortest[: bisect.bisect_right(totals, self.tokens)])] if lengths else []


class Batcher:
    def __init__(self, limits: BatchLimits) -> None:
        self.limits = limits
        # What waits in each lane, resumed jobs aside.
        self.tickets: Counter[Lane] = Counter()
        self.tokens: Counter[Lane] = Counter()  # that are not cached
        self._resumed: dict[Job, None] = {}
        self._lanes: dict[Lane, dict[Ticket, OrderedDict[Job, None]]] = {}
        self._turns = Turns()
        self._count = 0

    def __len__(self) -> int:
        return self._count + len(self._resumed)

    def add(self, job: Job) -> None:
        """A job that has run before goes ahead of its ticket's others."""
        ticket = job.ticket
        queues = self._lanes.setdefault(ticket.lane, {})
        queue = queues.setdefault(ticket, OrderedDict())
        queue[job] = None
        queue.move_to_end(job, last=not job.attempts)
        self._tally(job, +1)

    def resume(self, job: Job) -> None:
        """Ahead of everything, and outside every bound."""
        self._resumed[job] = None

    def discard(self, job: Job) -> None:
        self._resumed.pop(job, None)
        if self._is_queued(job):
            queues = self._lanes[job.ticket.lane]
            del queues[job.ticket][job]
            if not queues[job.ticket]:
                del queues[job.ticket]
            self._tally(job, -1)

    def waiting_tickets(self) -> list[Ticket]:
        queued = (ticket for queues in self._lanes.values() for ticket in queues)
        return list(dict.fromkeys([*(job.ticket for job in self._resumed), *queued]))

    def charge(self, job: Job) -> None:
        """Its key has been given a place for it."""
        self._turns.charge(job.owner, job.outstanding_tokens)

    def closes_at(self, room: int) -> float:
        """When the waiting jobs should go to replicas that have this much room, and other work meanwhile."""
        full = len(self) >= min(room, self.limits.size) or self.tokens.total() >= self.limits.tokens
        if full or self._resumed or not self._lanes:
            return 0
        tickets = (ticket for queues in self._lanes.values() for ticket in queues)
        return min(ticket.arrived for ticket in tickets) + self.limits.wait_s

    def in_turn(self, places: Mapping[Lane, int] = {}) -> Iterator[Job]:
        """Resumed jobs; then by tier, from the key that has the fewest `places`, or else the least work.

        The caller discards each job that it places. A ticket whose job it leaves is passed over.
        """
        yield from (job for job in list(self._resumed) if job in self._resumed)
        jobs = {lane: self._in_turn_within(lane) for lane in self._lanes}
        turns = [(lane.flex, places.get(lane, 0), self._turns.had(lane.key_name), lane) for lane in jobs]
        heapq.heapify(turns)
        while turns:
            flex, held, _, lane = heapq.heappop(turns)
            if job := next(jobs[lane], None):
                yield job
                held += not self._is_queued(job)
                heapq.heappush(turns, (flex, held, self._turns.had(lane.key_name), lane))

    def _in_turn_within(self, lane: Lane) -> Iterator[Job]:
        """One at a time from the ticket that has the fewest running."""
        queues = self._lanes.get(lane, {})
        turns = [(ticket.running, ticket.arrived, order, ticket) for order, ticket in enumerate(queues)]
        heapq.heapify(turns)
        while turns:
            running, arrived, order, ticket = heapq.heappop(turns)
            if queue := queues.get(ticket):
                job = next(iter(queue))
                yield job
                if job not in queue:
                    heapq.heappush(turns, (running + 1, arrived, order, ticket))

    def _is_queued(self, job: Job) -> bool:
        return job in self._lanes.get(job.ticket.lane, {}).get(job.ticket, ())

    def _tally(self, job: Job, change: int) -> None:
        lane = job.ticket.lane
        self._count += change
        self.tickets[lane] = len(self._lanes[lane])
        self.tokens[lane] += change * job.queued_tokens
        if not self.tickets[lane]:
            del self._lanes[lane], self.tickets[lane], self.tokens[lane]
