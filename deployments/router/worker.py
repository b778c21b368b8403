"""The router's side of one replica: the jobs that it holds, and the stream that is open while it has any."""

import asyncio
import contextvars
import logging
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial

from deployments.router.jobs import Job
from deployments.router.link import ReplicaLink
from gemma_engine.spec import Request, TokenEvent

logger = logging.getLogger("ray.serve")

_Calls = asyncio.Queue[Callable[[], Awaitable[None]]]


class Worker:
    """`on_room` is called when jobs have ended; `on_lost`, with the jobs it held, when the link breaks."""

    def __init__(
        self,
        link: ReplicaLink,
        capacity: int,
        on_room: Callable[[], None],
        on_lost: Callable[["Worker", list[Job]], None],
    ) -> None:
        self.jobs: dict[str, Job] = {}
        self._link = link
        self._capacity = capacity
        self._on_room = on_room
        self._on_lost = on_lost
        self._stream_id = ""
        self._calls: _Calls = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

    @property
    def room(self) -> int:
        return self._capacity - len(self.jobs)

    @property
    def outstanding_tokens(self) -> int:
        return sum(job.outstanding_tokens for job in self.jobs.values())

    def send(self, batch: Sequence[Job]) -> None:
        self.jobs.update((job.request.id, job) for job in batch)
        requests = [job.request for job in batch]
        if self._task:
            self._calls.put_nowait(partial(self._link.submit, self._stream_id, requests))
            return
        self._stream_id, self._calls = uuid.uuid4().hex, asyncio.Queue()
        # Serve cancels a call with the HTTP request in whose context it was made. These belong to none.
        self._task = asyncio.create_task(self._converse(requests), context=contextvars.Context())

    def withdraw(self, jobs: Sequence[Job]) -> None:
        """Stop those of `jobs` that run here."""
        if request_ids := [job.request.id for job in jobs if self.jobs.pop(job.request.id, None)]:
            self._calls.put_nowait(partial(self._abort, request_ids))
            self._jobs_ended()

    async def _converse(self, first_batch: list[Request]) -> None:
        calls = self._calls
        try:
            async with (
                aclosing(self._link.stream(self._stream_id, first_batch)) as messages,
                asyncio.TaskGroup() as group,
            ):
                await anext(messages)
                group.create_task(_call_in_order(calls))
                while True:
                    self._deliver(await anext(messages))
        except Exception as error:
            if self._task is asyncio.current_task():  # else the stream had been closed already
                logger.warning("Lost a replica that held %d sequences: %r", len(self.jobs), error)
                lost, self.jobs, self._task = list(self.jobs.values()), {}, None
                self._on_lost(self, lost)

    async def _abort(self, request_ids: list[str]) -> None:
        with suppress(Exception):  # a draining replica takes no calls, yet still serves its other jobs
            await self._link.abort(request_ids)

    def _deliver(self, events: list[TokenEvent]) -> None:
        held = len(self.jobs)
        for event in events:
            if job := self.jobs.get(event.request_id):
                job.ticket.deliver(job, event)
                if event.finish_reason:
                    del self.jobs[event.request_id]
        if len(self.jobs) < held:
            self._jobs_ended()

    def _jobs_ended(self) -> None:
        if self._task and not self.jobs:  # an open stream would keep the replica from draining
            self._task.cancel()
            self._task = None
        self._on_room()


async def _call_in_order(calls: _Calls) -> None:
    """One call at a time, so that an abort cannot overtake the batch that it refers to."""
    while True:
        call = await calls.get()
        await call()
