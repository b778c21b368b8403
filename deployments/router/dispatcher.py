"""One served model as the router sees it: a bounded queue in front of replicas that may die."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from deployments.router.batcher import Batcher, BatchLimits
from deployments.router.demand import Demand
from deployments.router.errors import (
    CrashLoopError,
    DeadlineError,
    QueueFullError,
    RouterError,
    StalledReaderError,
    UnavailableError,
)
from deployments.router.jobs import NOBODY, Client, Job, Lane, Ticket
from deployments.router.link import Wanted
from deployments.router.metrics import Meter
from deployments.router.placement import can_run, has_had_its_turn, place, places_held
from deployments.router.replica_client import ReplicaClient
from deployments.router.replica_set import ReplicaSet
from deployments.router.suspects import Suspects
from deployments.settings import ModelSettings, Settings
from deployments.table import Entry, Load
from gemma_engine.cache.sections import tokens_in
from gemma_engine.core.card import ModelCard
from gemma_engine.types import PromptProgress, Request, TokenEvent

logger = logging.getLogger(__name__)

MOST_UNTAKEN_TOKENS = 1 << 18  # above the longest context, so that one prompt's logprobs always fit
_SEE_LOG = "the server's log has the cause"  # which may name its paths


class Dispatcher:
    """Of one generation. `on_needed` is called when a request finds that it has no replica."""

    def __init__(
        self, entry: Entry, table_number: int, settings: Settings, meter: Meter, on_needed: Callable[[], None]
    ) -> None:
        model = entry.generation.model
        self.name = model.served_name
        self.entry = entry
        self.batcher = Batcher(_batch_limits(settings))
        self.replicas = ReplicaSet(
            lambda id, link, card: ReplicaClient(id, link, card, model.max_batch, settings.routers, self),
            self._on_news,
            Wanted(entry.adapters, entry.memory_cap, table_number),
        )
        self.demand = Demand(lambda: None if self.replicas.ready else on_needed())
        self.meter = meter
        self._is_closed = False
        self._suspects = Suspects()
        self._expected: dict[Client, Lane] = {}  # requests that are still being prepared
        self._num_expected: Counter[Lane] = Counter()
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._news: asyncio.Future[None] = self._loop.create_future()

    @property
    def model(self) -> ModelSettings:
        return self.entry.generation.model

    @property
    def load(self) -> Load:
        return Load(
            replicas=len(self.replicas.ready),
            requests=self.demand.requests,
            idle_s=self.demand.idle_s,
            adapters_in_use=self.demand.adapters,
            has_adapters=self.replicas.has_adapters,
            adapter_fault=self.replicas.adapter_fault,
        )

    def follow(self, entry: Entry, settings: Settings, table_number: int) -> None:
        self.entry = entry
        self._settings = settings
        self.batcher.limits = _batch_limits(settings)
        self.replicas.want(Wanted(entry.adapters, entry.memory_cap, table_number))
        self._on_news()

    def close(self) -> None:
        """It still has requests only if the supervisor could not hear this router."""
        self._is_closed = True
        self._on_news()

    def card_of(self, adapter_key: str | None) -> ModelCard | None:
        """None until a replica has described it."""
        return self.replicas.card and self.replicas.card.find(adapter_key)

    def next_news(self) -> asyncio.Future[None]:
        """Of its replicas, or of its place in the table. Raises if no replica is to be expected."""
        if fault := self._fault():
            raise fault
        if self.replicas.adapter_fault:
            raise UnavailableError(f"an adapter of {self.name} could not be loaded: {_SEE_LOG}")
        return self._news

    def expect(self, client: Client, flex: bool) -> None:
        """Keep a place in the queue for a request, before any work is spent on preparing it."""
        if client in self._expected:
            return
        if fault := self._fault():
            raise fault
        lane = Lane(flex, client.key_name)
        most = self._settings.max_queue
        waiting = _in_tier(self.batcher.tickets + self._num_expected, lane)
        if waiting.total() >= most + self._room() and waiting[lane] >= most / len(waiting):
            raise self._full_of(f"{most} requests")
        self._expected[client] = lane
        self._num_expected[lane] += 1

    def stop_expecting(self, client: Client) -> None:
        if lane := self._expected.pop(client, None):
            self._num_expected[lane] -= 1

    @contextmanager
    def submit(
        self,
        requests: Sequence[Request],
        client: Client = NOBODY,
        flex: bool = False,
        marks: Sequence[list[int]] = (),
        card: ModelCard | None = None,
    ) -> Iterator[Ticket]:
        """Queue one HTTP request's sequences, made by that `card`. Leaving the block stops them."""
        self.expect(client, flex)
        self.stop_expecting(client)
        ticket = Ticket(requests, self._loop.time(), client, flex, marks)
        card = card or self.card_of(ticket.adapter)
        assert card
        ticket.tokenizer = card.tokenizer.digest
        self._enqueue(ticket)
        deadline = self._loop.call_later(
            self._settings.request_timeout_s, lambda: self.fail(ticket, self.deadline_error())
        )
        try:
            yield ticket
        finally:
            deadline.cancel()
            self._withdraw(ticket.jobs)

    def deadline_error(self) -> DeadlineError:
        """For a request whose time is up now. It names no other model, which its key may not know of."""
        limit = f"within the limit of {self._settings.request_timeout_s:g} s"
        if self.entry.waits_for_room:
            cause = "the room that it needs is held by models in use"
            return DeadlineError(f"{self.name} could not wake {limit}: {cause}")
        cause = "" if self.replicas.ready else f": {self.name} has no replica that is ready"
        return DeadlineError(f"the request was not finished {limit}{cause}")

    def finish(self, job: Job, reason: str) -> None:
        """The caller says when a job is over, since a stop string may end it before its replica does."""
        self.meter.count_ending(job, reason, self._loop.time())
        self._withdraw([job])

    def fail(self, ticket: Ticket, error: RouterError) -> None:
        logger.warning("request %s: %s", ticket.client.request_id, error)
        ticket.client.on_failure(error)
        self._withdraw(ticket.jobs)
        ticket.fail(error)

    def on_batch(self, size: int) -> None:
        self.meter.batch_sizes.observe(size)

    def on_event(self, job: Job, event: TokenEvent) -> None:
        now = self._loop.time()
        self.meter.count_event(job, event, now)
        had_its_turn = has_had_its_turn(job)
        try:
            job.ticket.client.on_event(job, event)
            if job.ticket.untaken_tokens > MOST_UNTAKEN_TOKENS:
                raise StalledReaderError("the client stopped reading this stream")
        except RouterError as error:
            self.fail(job.ticket, error)
        else:
            job.ticket.deliver(job, event)
        job.last_event_at = now
        is_cleared = self._suspects.clear(job, has_ended=bool(event.finish_reason))
        if is_cleared or had_its_turn != has_had_its_turn(job):
            self.on_room()

    def on_progress(self, job: Job, progress: PromptProgress) -> None:
        is_new_attempt = job.progress is None or job.progress.request_id != progress.request_id
        if job.attempts > 1 and is_new_attempt:
            self.meter.recomputed_tokens.observe(max(0, job.num_computed - progress.cached))
        job.ticket.report(job, progress)

    def on_room(self) -> None:
        """Dispatch, but not at once: all that arrives in one turn of the loop shares a batch."""
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_soon(self._dispatch)

    def on_returned(self, job: Job) -> None:
        self.batcher.resume(job)
        ticket = job.ticket
        if not ticket.running and all(other.last_event_at is None for other in ticket.jobs):
            ticket.fingerprint = None  # nothing has been said yet, so any replica may say it

    def on_lost(self, jobs: list[Job], was_isolated: bool) -> None:
        # The shortest first: they are the soonest back, and so cleared.
        for job in sorted(jobs, key=lambda job: len(job.request.prompt) + len(job.generated)):
            if job.runs_alone and was_isolated:
                message = (
                    "this request crashed four replicas, the last with nothing else to run: do not repeat it"
                )
                self.fail(job.ticket, CrashLoopError(message))
                continue
            request_id = job.ticket.client.request_id
            logger.warning("request %s: resuming after %d tokens", request_id, len(job.generated))
            self.meter.resumes.inc()
            self._suspects.accuse(job)
            self.on_returned(job)

    def _enqueue(self, ticket: Ticket) -> None:
        """A key with nothing in the queue is admitted with a request of any size."""
        for job in ticket.jobs:
            job.queued_tokens = self._fewest_uncached_tokens(job)
        most = self._settings.max_queue_tokens
        waiting = _in_tier(self.batcher.tokens, ticket.lane)
        if waiting[ticket.lane]:
            waiting[ticket.lane] += sum(job.queued_tokens for job in ticket.jobs)
            if waiting.total() > most and waiting[ticket.lane] > most / len(waiting):
                raise self._full_of(f"{most} tokens")
        for job in ticket.jobs:
            self.batcher.add(job)
        self.on_room()

    def _full_of(self, what: str) -> QueueFullError:
        return QueueFullError(f"{self.name} has a full queue of {what}: try again later")

    def _fewest_uncached_tokens(self, job: Job) -> int:
        prompt_tokens = len(job.request.prompt)
        if job.repeats_prompt:  # whose first choice will have cached all that can be
            return prompt_tokens - tokens_in(len(job.marks))
        return min((replica.uncached_tokens(job) for replica in self.replicas.ready), default=prompt_tokens)

    def _room(self) -> int:
        """A model that is about to be loaded for its requests counts the places that it will have."""
        is_coming = (self.model.on_demand or self.entry.is_new) and not self.replicas.ready
        return self.model.max_batch if is_coming else self.replicas.room

    def _fault(self) -> UnavailableError | None:
        """A model that has run here, and is not on demand, is waited for: Serve never stops trying."""
        if self._is_closed:
            return UnavailableError(f"{self.name} was replaced while this request waited: send it again")
        is_hopeless = self.model.on_demand or not self.replicas.card
        if self.entry.fault and is_hopeless and not self.replicas.ready:
            return UnavailableError(f"{self.name} could not be loaded: {_SEE_LOG}")
        return None

    def _on_news(self) -> None:
        self._news.set_result(None)
        self._news = self._loop.create_future()
        self.on_room()

    def _withdraw(self, jobs: Sequence[Job]) -> None:
        leaving = set(jobs)
        for job in leaving:
            self.batcher.discard(job)
        for replica in self.replicas.everyone:
            replica.withdraw(leaving)

    def _dispatch(self) -> None:
        if fault := self._fault():
            for ticket in self.batcher.waiting_tickets():
                self.fail(ticket, fault)
        replicas = self.replicas.ready
        if not (replicas and self.batcher):
            return
        closes_at = self.batcher.closes_at(self.replicas.room)
        if all(replica.jobs for replica in replicas) and self._loop.time() < closes_at:
            self._timer = self._loop.call_at(closes_at, self._dispatch)
            return
        for job in self.batcher.in_turn(places_held(replicas)):
            if not self._place(job, replicas) and not job.crashes and not self.replicas.room:
                break
        for replica in replicas:
            replica.send(self.batcher.limits)

    def _place(self, job: Job, replicas: list[ReplicaClient]) -> bool:
        if self._suspects.must_wait(job, replicas):
            return False
        if placement := place(job, replicas):
            placement.replica.withdraw(placement.evicted)
            for evicted in placement.evicted:
                self.batcher.add(evicted)
            self.batcher.discard(job)
            if not job.attempts:
                self.meter.queue_times.observe(self._loop.time() - job.ticket.arrived)
            placement.replica.assign(job)
            self.batcher.charge(job)
        elif len(replicas) >= self.model.replicas and not any(can_run(replica, job) for replica in replicas):
            # No replica is missing, so none that could give the same text is on its way.
            message = (
                "the replica that ran this request was lost, and no other has its fingerprint: send it again"
            )
            self.fail(job.ticket, UnavailableError(message))
        return placement is not None


def _batch_limits(settings: Settings) -> BatchLimits:
    return BatchLimits(settings.batch_size, settings.batch_wait_ms / 1000)


def _in_tier(waiting: Counter[Lane], lane: Lane) -> Counter[Lane]:
    """That lane, and the others of its tier in which something waits.

    Each tier has its own bounds, so that bulk work cannot fill the queue for people. Nor can one key fill it
    for another: a full queue refuses only the keys that have their equal share of it.
    """
    return Counter({lane: 0} | {other: count for other, count in waiting.items() if other.flex == lane.flex})
