"""The router's side of one replica: the jobs that it holds, and the stream that is open while it has any."""

import asyncio
import contextvars
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Protocol

from deployments.router.jobs import Job
from deployments.router.link import Message, ReplicaLink
from deployments.router.warmth import Warmth
from gemma_engine.core.card import ModelCard
from gemma_engine.types import PromptProgress, Request, TokenEvent

logger = logging.getLogger("ray.serve")

SILENCE_S = 15.0  # a replica speaks every few seconds, however long its step; a frozen one does not

_Calls = asyncio.Queue[Callable[[], Awaitable[None]]]


class ReplicaObserver(Protocol):
    def on_event(self, job: Job, event: TokenEvent) -> None: ...

    def on_progress(self, job: Job, progress: PromptProgress) -> None: ...

    def on_room(self) -> None: ...

    def on_lost(self, jobs: list[Job]) -> None: ...


class ReplicaClient:
    def __init__(
        self, id: str, link: ReplicaLink, card: ModelCard, capacity: int, observer: ReplicaObserver
    ) -> None:
        self.id = id
        self.link = link
        self.card = card
        self.jobs: dict[str, Job] = {}  # by the id of their present attempt
        self.lost = asyncio.Event()
        self._capacity = capacity
        self._observer = observer
        self._warmth = Warmth()
        self._unsent: dict[Job, Request] = {}
        self._stream_id = ""
        self._calls: _Calls = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

    @property
    def is_isolating(self) -> bool:
        return len(self.jobs) == 1 and all(job.runs_alone for job in self.jobs.values())

    @property
    def room(self) -> int:
        return 0 if self.is_isolating else self._capacity - len(self.jobs)

    @property
    def outstanding_tokens(self) -> int:
        return sum(job.outstanding_tokens for job in self.jobs.values())

    @property
    def unsent(self) -> list[Job]:
        return list(self._unsent)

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
        job.unread = self.uncached_tokens(job)
        job.ticket.running += 1
        job.ticket.fingerprint = self.card.of(job.ticket.adapter).fingerprint
        self._warmth.expect(job.marks)

    def send(self, batch: Sequence[Job]) -> None:
        requests = [self._unsent.pop(job) for job in batch]
        if self._task:
            self._calls.put_nowait(partial(self.link.submit, self._stream_id, requests))
            return
        self._stream_id = uuid.uuid4().hex
        self._calls = asyncio.Queue()
        # In a context of its own, or its log lines would carry the id of whichever request came first.
        running = self._run_stream(self._stream_id, requests, self._calls)
        self._task = asyncio.create_task(running, context=contextvars.Context())

    def withdraw(self, jobs: Collection[Job]) -> None:
        """Stop those of `jobs` that run here."""
        if request_ids := [request_id for request_id, job in self.jobs.items() if job in jobs]:
            self._calls.put_nowait(partial(self._abort, request_ids))
            for request_id in request_ids:
                self._release(request_id)

    async def _run_stream(self, stream_id: str, first_batch: list[Request], calls: _Calls) -> None:
        try:
            async with (
                aclosing(self.link.stream(stream_id, first_batch)) as messages,
                asyncio.TaskGroup() as group,
            ):
                await _next_message(messages)
                group.create_task(_call_in_order(calls))
                while True:
                    self._deliver(await _next_message(messages))
        except Exception as error:
            if self._task is asyncio.current_task():  # else the stream had been closed already
                logger.warning("Lost a replica that held %d sequences: %r", len(self.jobs), error)
                self._task = None
                self.lost.set()
                self._observer.on_lost([self._release(request_id) for request_id in list(self.jobs)])

    async def _abort(self, request_ids: list[str]) -> None:
        with suppress(Exception):  # a draining replica takes no calls, yet still serves its other jobs
            await self.link.abort(request_ids)

    def _deliver(self, message: Message) -> None:
        for event in message:
            if not (job := self.jobs.get(event.request_id)):
                continue
            if isinstance(event, PromptProgress):
                self._observer.on_progress(job, event)
                continue
            if event.finish_reason:
                self._release(event.request_id)
            self._observer.on_event(job, event)

    def _release(self, request_id: str) -> Job:
        job = self.jobs.pop(request_id)
        job.ticket.running -= 1
        self._unsent.pop(job, None)
        if self._task and not self.jobs:  # an open stream would keep the replica from draining
            self._task.cancel()
            self._task = None
        self._observer.on_room()
        return job


async def _next_message(messages: AsyncIterator[Message]) -> Message:
    async with asyncio.timeout(SILENCE_S):
        return await anext(messages)


async def _call_in_order(calls: _Calls) -> None:
    """One call at a time, so that an abort cannot overtake the batch that it refers to."""
    while True:
        call = await calls.get()
        await call()
