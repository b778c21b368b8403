"""One served model as the router sees it: a bounded queue in front of its replicas."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from deployments.router.batcher import Batcher, BatchLimits
from deployments.router.jobs import Job, QueueFullError, Ticket, UnavailableError
from deployments.router.link import ReplicaLink
from deployments.router.placement import place
from deployments.router.worker import Worker
from gemma_engine.spec import ModelCard, Request

logger = logging.getLogger("ray.serve")

RECONNECT_S = 1.0


class ModelPool:
    def __init__(self, name: str, limits: BatchLimits, max_batch: int, max_queue: int) -> None:
        self.name = name
        self._max_batch = max_batch
        self._max_queue = max_queue
        self._batcher = Batcher(limits)
        self._card: ModelCard | None = None
        self._attendants: dict[str, asyncio.Task[None]] = {}  # by replica id
        self._ready: dict[Worker, asyncio.Event] = {}  # take batches; the event says that one was lost
        self._draining: list[Worker] = []  # only finish what they hold
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None

    @property
    def ready_replicas(self) -> int:
        return len(self._ready)

    @property
    def queued_requests(self) -> int:
        return self._batcher.waiting_tickets

    @property
    def card(self) -> ModelCard:
        """Outlives the replica that gave it, so that requests can wait for a replacement."""
        if self._card is None:
            raise UnavailableError(f"{self.name} is still loading: try again when GET /health answers 200")
        return self._card

    def add_replica(self, replica_id: str, link: ReplicaLink) -> None:
        self._attendants[replica_id] = asyncio.create_task(self._attend(link))

    def remove_replica(self, replica_id: str) -> None:
        """Send it nothing more. Its running jobs go on for as long as it lives."""
        self._attendants.pop(replica_id).cancel()

    @contextmanager
    def submit(self, requests: Sequence[Request]) -> Iterator[Ticket]:
        """Queue one HTTP request's sequences. Leaving the block stops those that have not finished."""
        room = sum(worker.room for worker in self._ready)
        if self.queued_requests >= self._max_queue + room:
            raise QueueFullError(
                f"{self.name} has a full queue of {self._max_queue} requests: try again later"
            )
        ticket = Ticket(requests, self._loop.time())
        self._batcher.add(ticket.jobs)
        self._dispatch_soon()
        try:
            yield ticket
        finally:
            self.withdraw(ticket.jobs)

    def withdraw(self, jobs: Sequence[Job]) -> None:
        """Stop jobs wherever they are."""
        for job in jobs:
            self._batcher.discard(job)
        for worker in (*self._ready, *self._draining):
            worker.withdraw(jobs)

    async def _attend(self, link: ReplicaLink) -> None:
        """Keep one replica in service for as long as it is listed: an unreachable one may not be dead."""
        while True:
            try:
                self._card = await link.describe()
            except Exception as error:
                logger.warning("A replica of %s does not answer: %r", self.name, error)
            else:
                await self._employ(Worker(link, self._max_batch, self._dispatch_soon, self._lose))
            await asyncio.sleep(RECONNECT_S)

    async def _employ(self, worker: Worker) -> None:
        lost = self._ready[worker] = asyncio.Event()
        self._dispatch_soon()
        try:
            await lost.wait()
        finally:
            self._ready.pop(worker, None)
            self._draining = [other for other in (*self._draining, worker) if other.jobs]

    def _lose(self, worker: Worker, jobs: list[Job]) -> None:
        if lost := self._ready.pop(worker, None):
            lost.set()
        for job in jobs:
            job.ticket.fail(UnavailableError("the replica that ran this request was lost: send it again"))

    def _dispatch_soon(self) -> None:
        """Not at once, so that all that arrives in one turn of the loop shares a batch."""
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        while self._batcher and (placement := place(self._ready, len(self._batcher))):
            worker, room = placement
            batch = self._batcher.take(self._loop.time(), room, at_once=not worker.jobs)
            if not batch:
                self._timer = self._loop.call_at(self._batcher.closes_at, self._dispatch)
                return
            worker.send(batch)
