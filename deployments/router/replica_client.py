"""The router's side of one replica: the jobs that it holds, and the channel that is open while it has any."""

import asyncio
import logging
from collections.abc import Collection
from typing import Protocol

from deployments.router.batcher import BatchLimits
from deployments.router.cargo import Cargo
from deployments.router.channel import Channel, Order
from deployments.router.jobs import Job
from deployments.router.link import Message, ReplicaLink, Returned, Wanted
from deployments.router.warmth import Warmth
from gemma_engine.core.card import ModelCard
from gemma_engine.loading.memory_plan import requests_bytes
from gemma_engine.types import PromptProgress, Request, TokenEvent

logger = logging.getLogger(__name__)

RESERVED_S = 1.0  # before a replica that another router has to itself is tried again


class ReplicaObserver(Protocol):
    def on_batch(self, size: int) -> None: ...

    def on_event(self, job: Job, event: TokenEvent) -> None: ...

    def on_progress(self, job: Job, progress: PromptProgress) -> None: ...

    def on_room(self) -> None: ...

    def on_returned(self, job: Job) -> None:
        """Through no fault of its own."""

    def on_lost(self, jobs: list[Job], was_isolated: bool) -> None: ...


class ReplicaClient:
    def __init__(
        self,
        id: str,
        link: ReplicaLink,
        card: ModelCard,
        capacity: int,
        routers: int,
        observer: ReplicaObserver,
    ) -> None:
        """So many `routers` share the memory that the replica has for requests."""
        self.id = id
        self.link = link
        self.card = card
        self.wanted: Wanted | None = None  # when it gave that card
        self.adapter_fault: str | None = None
        self.jobs: dict[str, Job] = {}  # by the id of their present attempt
        has_tower = bool(card.tower or card.audio_tower)
        self.cargo = Cargo(requests_bytes(card.context, capacity, has_tower) // routers, capacity)
        self.lost = asyncio.Event()  # to new jobs. Those that it has may yet finish
        self._capacity = capacity
        self._observer = observer
        self._warmth = Warmth()
        self._unsent: dict[Job, Request] = {}
        self._channel: Channel | None = None
        self._is_reserved = False

    @property
    def is_isolating(self) -> bool:
        """For this router or for another."""
        return self._is_reserved or self._has_lone_suspect

    @property
    def room(self) -> int:
        return 0 if self.is_isolating else self._capacity - len(self.jobs)

    @property
    def outstanding_tokens(self) -> int:
        return sum(job.outstanding_tokens for job in self.jobs.values())

    @property
    def cached_tokens(self) -> int:
        return self._warmth.num_tokens

    def uncached_tokens(self, job: Job) -> int:
        return len(job.request.prompt) + len(job.generated) - self._warmth.cached_tokens(job.marks)

    async def follow_cache(self) -> None:
        await self._warmth.follow(
            self.link, lambda: (mark for job in self.jobs.values() for mark in job.marks)
        )

    def assign(self, job: Job) -> None:
        """Take a job, to be sent with the next batch."""
        request = self._unsent[job] = job.next_attempt()
        self.jobs[request.id] = job
        self.cargo.add(job)
        job.unread = self.uncached_tokens(job)
        job.ticket.running += 1
        job.ticket.fingerprint = self.card.of(job.ticket.adapter).fingerprint
        self._warmth.expect(job.marks)

    def send(self, limits: BatchLimits) -> None:
        """The jobs that it has been assigned since the last time."""
        if not self._unsent:
            return
        self._channel = self._channel or Channel(self.link, self.cargo.parcels, self)
        self._channel.isolate(self._has_lone_suspect)
        self._channel.send([Order(request, job.parcels) for job, request in self._unsent.items()], limits)
        self._unsent = {}

    def withdraw(self, jobs: Collection[Job]) -> None:
        """Stop those of `jobs` that run here."""
        for request_id in [request_id for request_id, job in self.jobs.items() if job in jobs]:
            if self._channel:
                self._channel.abort(request_id)
            self._release(request_id)

    def on_batch(self, size: int) -> None:
        self._observer.on_batch(size)

    def on_message(self, message: Message) -> None:
        for event in message:
            if not (job := self.jobs.get(event.request_id)):
                continue
            match event:
                case PromptProgress():
                    self._observer.on_progress(job, event)
                case Returned():
                    self.on_undelivered([event.request_id])
                case TokenEvent():
                    if event.finish_reason:
                        self._release(event.request_id)
                    self._observer.on_event(job, event)
        if self._channel:
            self._channel.isolate(self._has_lone_suspect)

    def on_call_failed(self) -> None:
        self.lost.set()

    def on_undelivered(self, request_ids: list[str]) -> None:
        if not self._is_reserved:
            self._is_reserved = True
            asyncio.get_running_loop().call_later(RESERVED_S, self._try_again)
        for request_id in filter(self.jobs.__contains__, request_ids):
            self._observer.on_returned(self._release(request_id))

    def on_broken(self, error: Exception) -> None:
        logger.warning("Lost a replica that held %d sequences: %r", len(self.jobs), error)
        was_isolated = bool(self._channel and self._channel.is_isolated)
        self._channel = None
        self.lost.set()
        self._observer.on_lost([self._release(request_id) for request_id in list(self.jobs)], was_isolated)

    @property
    def _has_lone_suspect(self) -> bool:
        return len(self.jobs) == 1 and all(job.runs_alone for job in self.jobs.values())

    def _try_again(self) -> None:
        self._is_reserved = False
        self._observer.on_room()

    def _release(self, request_id: str) -> Job:
        job = self.jobs.pop(request_id)
        job.ticket.running -= 1
        self.cargo.remove(job)
        self._unsent.pop(job, None)
        if self._channel and not self.jobs:  # an open stream would keep the replica from draining
            self._channel.close()
            self._channel = None
        elif self._channel and job.parcels:
            self._channel.drop_unused_parcels()
        self._observer.on_room()
        return job
