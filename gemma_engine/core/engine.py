"""The engine: requests go in, and each `step` moves all of them forward."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from typing import Any, overload

import numpy as np

from gemma_engine import speculation
from gemma_engine.cache.manager import CacheManager
from gemma_engine.core.budget import Pacer
from gemma_engine.core.checks import check_request
from gemma_engine.core.generation import Generation, generate
from gemma_engine.core.loaded_model import AdapterChange, LoadedModel, load_model, prepare_adapters
from gemma_engine.core.preparation import IDLE_WAIT_S, Preparer, is_slow_to_prepare
from gemma_engine.core.replies import Reply, make_reply
from gemma_engine.core.scheduler import Drafts, Scheduler
from gemma_engine.core.sequence import SequenceGroup
from gemma_engine.core.span_encoder import SpanEncoder
from gemma_engine.core.storing import open_store
from gemma_engine.errors import RequestError, trace_without_message
from gemma_engine.loading.memory_plan import MAPPED_ROWS, kept_soft_tokens
from gemma_engine.speculation import Drafter, DraftRequest, PromptLookup
from gemma_engine.system.memory import has_memory_to_spare, release_free_memory
from gemma_engine.types import (
    Chunk,
    EngineOptions,
    EngineStats,
    PromptProgress,
    Request,
    StepPlan,
    TokenEvent,
)

logger = logging.getLogger(__name__)

MEMORY_PERIOD_S = 2.0  # between looks at what the machine has free


class Engine:
    """Use `Engine.load`, and then one thread at a time."""

    def __init__(self, model: LoadedModel, clock: Callable[[], float] = time.monotonic) -> None:
        """The clock decides how much a step holds, and so when tokens come. It never decides which."""
        options = model.options
        self.card = model.card
        self.prompt_progress: list[PromptProgress] = []  # that the latest step made
        self._model = model
        self._clock = clock
        self._cache = CacheManager(model.layout, options)
        self._pacer = Pacer(model.runner.config, options.token_gap_ms / 1000, model.weights.precision)
        self._scheduler = Scheduler(self._cache, options.max_batch, options.step_size, self._pacer)
        self._preparer = Preparer(self._make_reply)
        self._store = open_store(model, self._pacer, clock)
        if self._store:
            self._cache.attach(self._store, self._pacer.seconds_to_read)
        self._encoder = model.towers and SpanEncoder(
            model.towers, kept_soft_tokens(options), clock, self._store
        )
        self._drafter: Drafter | None = None
        if options.speculation and self._cache.can_rewind:
            self._drafter = model.draft or PromptLookup()
        self._replies: dict[str, Reply] = {}  # those that the scheduler has
        self._step_seconds = 0.0  # of the last one
        self._num_mapped_rows = 0
        self._spare_share = 1.0
        self._memory_seen_at = -math.inf
        self._follow_memory(clock())

    @classmethod
    def load(cls, model: str, **options: Any) -> Engine:
        """`model` is anything that `--model` takes, and `options` are the fields of `EngineOptions`."""
        return cls(load_model(str(model), EngineOptions.parse(options)))

    @property
    def busy(self) -> bool:
        return bool(self._replies or self._preparer.pending)

    @property
    def step_tokens(self) -> int:
        return self._model.options.step_size

    @property
    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting) + len(self._preparer.pending),
            pages=self._cache.pages,
            free_pages=self._cache.free_pages,
            preemptions=self._scheduler.preemptions,
            encoded_spans=self._encoder.num_encoded if self._encoder else 0,
            loaded_tokens=self._cache.num_loaded_tokens,
            store_faults=self._store.num_faults if self._store else 0,
        )

    @property
    def progress(self) -> int:
        """Changes all through a step, however long, unless it hangs. Any thread may read this one."""
        return self._model.ops.progress()

    def cached_marks(self) -> set[int]:
        """What the cache holds, as `marks_of` names a request's prefixes."""
        return self._cache.marks()

    def add(self, request: Request) -> None:
        if request.id in self._replies or request.id in self._preparer.pending:
            raise RequestError(f"request {request.id!r} is already running")
        card = self.card.of(request.adapter)
        check_request(card, request)
        if request.adapter != card.adapter:  # a name may come to mean other contents, so no cache goes by it
            request = replace(request, adapter=card.adapter)
        if is_slow_to_prepare(request):
            self._preparer.start(request)
        else:
            self._enqueue(self._make_reply(request))

    def abort(self, request_id: str) -> None:
        self._preparer.cancel(request_id)
        if self._replies.pop(request_id, None):
            group = self._scheduler.remove(request_id)
            if self._drafter:
                self._drafter.forget(group.sequences[0].id)

    def prepare_for_grammars(self) -> None:
        """Or else the first request with a grammar does this, and holds the others up for a moment."""
        for card in [] if self.card.embedder else self.card.with_adapters:
            self._model.grammar_vocabularies.of(card.stop_tokens)
        release_free_memory()

    def prepare_adapters(self, places: Mapping[str, str]) -> AdapterChange:
        """The slow half of a change, for another thread while steps go on. Make one change at a time."""
        return prepare_adapters(self._model, places)

    def change_adapters(self, change: AdapterChange) -> list[TokenEvent]:
        """The quick half. It ends the requests of adapters that have left, and gives their last events."""
        self._model = change.model
        self._model.runner.programs = change.programs
        self.card = change.model.card
        if self._store:
            self._store.fingerprints |= change.model.adapters.fingerprints
        requests = [*(reply.request for reply in self._replies.values()), *self._preparer.requests.values()]
        orphans = [request.id for request in requests if not self.card.find(request.adapter)]
        for request_id in orphans:
            self.abort(request_id)
        return [TokenEvent(id, finish_reason="error", error="its adapter was removed") for id in orphans]

    def cap_memory(self, memory: int | None) -> None:
        """In place of a larger `memory_share`. It forgets the earlier prompts that lie beyond that."""
        self._spare_share = self._model.plan.spare_share(memory) if memory else 1.0
        self._memory_seen_at = -math.inf
        self._follow_memory(self._clock())

    def step(self) -> list[TokenEvent]:
        """A request's fault comes back as an event. An exception means the cache is lost: drop the engine."""
        try:
            return self._take_prepared() + self._step()
        except BaseException:
            if self._store:
                self._store.close()
            raise

    def run_until_idle(self) -> dict[str, TokenEvent]:
        """Gives each request's events, joined into one."""
        joined: dict[str, TokenEvent] = {}
        while self.busy:
            for event in self.step():
                if event.request_id in joined:
                    joined[event.request_id].extend(event)
                else:
                    joined[event.request_id] = event
        return joined

    def _make_reply(self, request: Request) -> Reply:
        """It changes nothing that others use, so even a fault that nobody foresaw need not end the engine."""
        try:
            return make_reply(request, self._model)
        except RequestError:
            raise
        except Exception as error:
            logger.error("request %s: %s", request.id, trace_without_message(error))
            raise RequestError("the request could not be prepared: the log has the cause") from error

    def _take_prepared(self) -> list[TokenEvent]:
        """Gives the last events of those that failed."""
        failures = []
        for id, prepared in self._preparer.take_ready(is_idle=not self._replies).items():
            try:
                self._enqueue(prepared.result())
            except RequestError as error:
                failures.append(TokenEvent(id, finish_reason="error", error=str(error)))
        return failures

    def _step(self) -> list[TokenEvent]:
        self.prompt_progress = []
        if self._encoder:
            self._encoder.work(self._scheduler.running, self._seconds_for_encoding())

        started = self._clock()
        plan = self._scheduler.schedule(self._drafts())
        if not plan:
            self._step_seconds = 0.0
            self._wait_for_threads()
            return []
        hidden = self._run(plan)
        events = self._read(plan, hidden)
        ended = self._clock()
        progress = (self._reply_of(chunk).progress_after(chunk, started, ended) for chunk in plan)
        self.prompt_progress = list(filter(None, progress))
        self._update(plan, events)

        self._step_seconds = ended - started
        self._pacer.learn(self._scheduler.work_planned, self._step_seconds)
        self._follow_memory(ended)
        return events

    def _wait_for_threads(self) -> None:
        """For a moment, so that a caller with nothing to compute does not spin."""
        if futures := self._cache.futures + (self._encoder.futures if self._encoder else []):
            wait(futures, IDLE_WAIT_S, FIRST_COMPLETED)

    def _enqueue(self, reply: Reply) -> None:
        request = reply.request
        sequences = reply.sequences(self._encoder.soft_tokens if self._encoder else {})
        self._replies[request.id] = reply
        self._scheduler.add(SequenceGroup(sequences, request.priority, request.flex, request.owner))

    def _seconds_for_encoding(self) -> float:
        """What the last step left of a full one. If steps are full, the encoder gets a third of the time."""
        full_step = self._pacer.seconds_for(self.step_tokens)
        return max(full_step - self._step_seconds, self._step_seconds / 2)

    def _drafts(self) -> Drafts:
        """The spare rows of a step are shared out, so a large batch drafts nothing."""
        if not (self._drafter and self._replies):
            return {}
        spare_rows = min(speculation.SPARE_ROWS, self.step_tokens)
        rows_each = spare_rows // len(self._replies)
        if rows_each < 2:
            return {}
        streams = [group for group in self._scheduler.running if group.is_decoding]
        positions = [sequence.computed for group in streams for sequence in group.sequences]
        wanted = {}
        for group in streams:
            reply = self._replies[group.id]
            if reply.most_drafts > 0:
                (sequence,) = group.sequences
                wanted[sequence.id] = DraftRequest(
                    request=reply.request,
                    tokens=sequence.tokens,
                    limit=min(rows_each - 1, reply.most_drafts),
                    row_price=self._pacer.row_price(sequence.computed, positions),
                    last_hidden=reply.last_hidden,
                    page_tables=self._cache.page_tables(sequence),
                )
        return self._drafter.propose(wanted)

    def _run(self, plan: StepPlan) -> np.ndarray:
        """Gives the head's input for each wanted output."""
        hidden, captured = self._model.runner.run(plan)
        self._release_table_rows(plan)
        if self._model.lens and len(captured):
            tapped = [(chunk, self._reply_of(chunk).taps[chunk.sequence]) for chunk in plan if chunk.hooks]
            self._model.lens.read(tapped, captured)
        return hidden

    def _release_table_rows(self, plan: StepPlan) -> None:
        """Seldom, since giving memory back interrupts every core."""
        self._num_mapped_rows += sum(len(chunk.tokens) for chunk in plan)
        if self._num_mapped_rows >= MAPPED_ROWS:
            self._model.weights.release_rows()
            self._num_mapped_rows = 0

    def _read(self, plan: StepPlan, hidden: np.ndarray) -> list[TokenEvent]:
        chunks: dict[Reply, list[Chunk]] = {}
        rows = []
        indices = []  # of those rows in `hidden`
        first = 0
        for chunk in plan:
            reply = self._reply_of(chunk)
            chunks.setdefault(reply, []).append(chunk)
            for position in reply.take_states(chunk, hidden[first : first + len(chunk.outputs)]):
                rows.append((reply, chunk, position))
                indices.append(first + position - chunk.outputs.start)
            first += len(chunk.outputs)
        wanted = [reply.logits_for(chunk, position) for reply, chunk, position in rows]
        scored = self._model.head.score(hidden[indices], wanted)
        for (reply, chunk, position), scores in zip(rows, scored, strict=True):
            reply.read(chunk, position, scores)
        return [event for reply, own in chunks.items() if (event := reply.end_step(own))]

    def _update(self, plan: StepPlan, events: list[TokenEvent]) -> None:
        self._scheduler.update(plan, {event.request_id: event.tokens for event in events})
        for event in events:
            if event.finish_reason:
                self.abort(event.request_id)

    def _reply_of(self, chunk: Chunk) -> Reply:
        return self._replies[chunk.sequence.request]

    def _follow_memory(self, now: float) -> None:
        """Others are told what the cache counts on. Its spare pages are theirs first."""
        draft = self._model.draft
        self._model.reservation.resize(self._cache.unused_bytes + (draft.unused_bytes if draft else 0))
        if self._model.options.memory_share and now >= self._memory_seen_at + MEMORY_PERIOD_S:
            self._memory_seen_at = now
            unused = self._cache.allow_spare_pages(has_memory_to_spare(), self._spare_share)
            if any(unused):
                self._model.runner.give_back(unused)

    @overload
    def generate(self, prompts: str, **settings: Any) -> Generation: ...
    @overload
    def generate(self, prompts: list[str], **settings: Any) -> list[Generation]: ...
    def generate(self, prompts: str | list[str], **settings: Any) -> Generation | list[Generation]:
        """Continue one prompt, or many as a batch. `generation.generate` lists the settings."""
        if isinstance(prompts, str):
            return generate(self, [prompts], **settings)[0]
        return generate(self, prompts, **settings)
