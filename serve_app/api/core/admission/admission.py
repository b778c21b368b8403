"""One request's claim on its key's limits, and on the router's memory and threads."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self, TypeVar

from starlette.requests import ClientDisconnect, Request

from deployments.router.accounts import Account
from deployments.router.dispatcher import Dispatcher
from deployments.router.errors import QueueFullError, RouterError, TooLargeError
from deployments.router.jobs import BYTES_PER_LOGPROB, Client, Job, Lane, Ticket
from deployments.router.shares import Shares
from gemma_engine.loading.memory_plan import PROMPT_BYTES_PER_TOKEN
from gemma_engine.types import TokenEvent
from serve_app.api.core.admission.record import Record
from serve_app.api.core.admission.workers import Workers

T = TypeVar("T")

INLINE_BYTES = 1 << 14  # of a body whose work is done faster than a thread could be handed it
SMALL_BYTES = 1 << 20  # held by a small request

# A key's large requests stop at 3/4 of the memory, its small ones at 7/8, and the replies to both at 15/16.
LARGE_GREED = 3
SMALL_GREED = 7
REPLY_GREED = 15

# What things take, with their copies on the way. Each is near the most that was measured.
REQUEST_BYTES = 64 << 10
WORK_BYTES_PER_CHARACTER = 48  # of text, while it is rendered and tokenised
KEPT_BYTES_PER_TOKEN = 56  # of a reply, until it ends
UNSENT_BYTES_PER_TOKEN = 150
BYTES_PER_CELL = 5000  # of the lens
EMBEDDING_GROWTH = 14  # from float32 to JSON


class Resources:
    """A router's. Half of its memory is for what requests keep, and half for the work on them."""

    def __init__(self, limit: int) -> None:
        self.memory = Shares(limit // 2)
        self.workers = Workers(limit // 2)
        self.lock = threading.Lock()  # for the memory


class Admission(Client):
    """Entering it counts the request against its key, and leaving it gives everything back."""

    def __init__(self, resources: Resources, account: Account, record: Record) -> None:
        self.request_id = record.request_id
        self.key_name = account.key.name
        self.record = record
        self.body = bytearray()  # until it has been parsed
        self.body_bytes = 0
        self.dispatcher: Dispatcher | None = None
        self.ticket: Ticket | None = None
        self._resources = resources
        self._account = account
        self._lane = Lane(False, self.key_name)
        self._place = ExitStack()  # in a model's queue
        self._held = 0
        self._is_over = False

    def __enter__(self) -> Self:
        self._account.check_requests()
        self._account.check_tokens()
        self.hold(REQUEST_BYTES)
        self._account.requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._account.requests -= 1
        self._place.close()
        self.ticket = None  # which refers to this, and would otherwise wait for a collection
        with self._resources.lock:
            self._is_over = True
            self._resources.memory.add(self._lane, -self._held)

    def hold(self, size: int) -> None:
        """Call before keeping so many bytes. If the client has left, this is where a worker stops."""
        self._take(size, SMALL_GREED if self._held + size <= SMALL_BYTES else LARGE_GREED)

    def hold_tokens(self, count: int) -> None:
        self.hold(count * PROMPT_BYTES_PER_TOKEN)

    def release(self, size: int) -> None:
        with self._resources.lock:
            if not self._is_over:
                self._held -= size
                self._resources.memory.add(self._lane, -size)

    async def run(self, work: Callable[[], T], is_long: bool = False, size: int | None = None) -> T:
        """On a worker, if it is long or the body is large. By default its `size` goes by the body's."""
        if not is_long and self.body_bytes <= INLINE_BYTES:
            return work()
        size = self.body_bytes * WORK_BYTES_PER_CHARACTER if size is None else size
        return await self._resources.workers.run(work, self.key_name, size)

    def check_work(self, size: int, what: str) -> None:
        if size > self._resources.workers.largest:
            raise _too_large(what, self._resources.workers.largest)

    def join_queue(self, dispatcher: Dispatcher, adapter_key: str | None, flex: bool) -> None:
        """Before the request is prepared, so that a full queue refuses it at no cost."""
        if dispatcher is not self.dispatcher:  # else it has waited for its model to load, and keeps its place
            self._place.close()
            dispatcher.expect(self, flex)
            self._place.callback(dispatcher.stop_expecting, self)
        self._place.enter_context(dispatcher.demand.of(adapter_key))
        self.dispatcher = dispatcher
        with self._resources.lock:  # flex work has a share of its own
            self._resources.memory.add(self._lane, -self._held)
            self._lane = Lane(flex, self.key_name)
            self._resources.memory.add(self._lane, self._held)

    def check_tokens(self) -> None:
        """Again, since the requests that came with it may have been queued meanwhile."""
        self._account.check_tokens()

    def on_queued(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.record.queued_at = time.monotonic()
        self._account.charge(sum(job.queued_tokens for job in ticket.jobs if not job.repeats_prompt))

    def on_event(self, job: Job, event: TokenEvent) -> None:
        if job.last_event_at is None and not job.repeats_prompt:
            length = len(job.request.prompt)
            self.record.count_prompt(length, event.cached_tokens)
            self._account.charge(length - event.cached_tokens - job.queued_tokens)
        self.record.count_reply(len(event.tokens))
        self._account.charge(len(event.tokens))
        self._take(KEPT_BYTES_PER_TOKEN * len(event.tokens) + unsent_bytes(event), REPLY_GREED)

    def on_failure(self, error: RouterError) -> None:
        self.record.refuse(error.code)

    def _take(self, size: int, greed: int) -> None:
        memory = self._resources.memory
        largest = memory.limit * LARGE_GREED // (LARGE_GREED + 1)
        if self._held + size > largest:
            raise _too_large("this request and its reply", largest)
        with self._resources.lock:
            if self._is_over:
                raise ClientDisconnect
            if not memory.fits(self._lane, size, greed):
                raise QueueFullError("the router's memory is full of other requests: try again later")
            memory.add(self._lane, size)
            self._held += size


def admission_of(request: Request) -> Admission:
    return request.state.admission


def unsent_bytes(event: TokenEvent) -> int:
    """What it takes until it has been sent. A prompt's logprobs are held before it is queued."""
    size = UNSENT_BYTES_PER_TOKEN * len(event.tokens)
    for logprob in event.logprobs:
        size += BYTES_PER_LOGPROB * (1 + len(logprob.top))
    for column in event.columns:
        size += BYTES_PER_CELL * len(column.cells)
    return size + EMBEDDING_GROWTH * len(event.embedding or b"")


def _too_large(what: str, limit: int) -> TooLargeError:
    return TooLargeError(
        f"{what} would take more than the {limit >> 20} MiB that a router has for one: "
        "make it smaller, or serve with a larger --router-bytes"
    )
