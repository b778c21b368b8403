"""The engine: requests go in, and each `step` moves all of them forward."""

from __future__ import annotations

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, overload

import numpy as np

from gemma_engine import speculation
from gemma_engine.cache.manager import CacheManager
from gemma_engine.errors import RequestError
from gemma_engine.generation import Generation, generate
from gemma_engine.loading import LoadedModel, load_model
from gemma_engine.readouts.decision import DecisionReply
from gemma_engine.readouts.guidance import GuidedReply
from gemma_engine.readouts.lens.reader import Sighting
from gemma_engine.reply import Reply
from gemma_engine.sampling.constraint import Constraint
from gemma_engine.scheduler import Chunk, Scheduler
from gemma_engine.spec import EngineOptions, EngineStats, Request, TokenEvent


class Engine:
    """Use `Engine.load`, and then one thread at a time."""

    def __init__(self, model: LoadedModel, options: EngineOptions) -> None:
        self.card = model.card
        self._model = model
        self._speculates = options.speculation
        self._cache = CacheManager(model.layout, options.step_tokens, options.prefix_cache)
        self._scheduler = Scheduler(self._cache, options.max_batch, options.step_tokens)
        self._replies: dict[str, Reply] = {}
        # Apart, so that no grammar queues behind a large model's edits, which take seconds.
        self._grammar_threads, self._edit_thread = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._preparing: dict[str, Future[None]] = {}

    @classmethod
    def load(cls, model: str, **options: Any) -> Engine:
        """`model` is anything that `--model` takes, and `options` are the fields of `EngineOptions`."""
        chosen = EngineOptions(**options)
        return cls(load_model(str(model), chosen), chosen)

    @property
    def busy(self) -> bool:
        return bool(self._replies)

    @property
    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting) + len(self._preparing),
            pages=sum(pool.size for pool in self._cache.pools),
            free_pages=sum(pool.free for pool in self._cache.pools),
            preemptions=self._scheduler.preemptions,
        )

    @property
    def progress(self) -> int:
        """Changes all through a step, however long, unless it hangs. Any thread may read this one."""
        return self._model.ops.progress()

    def add(self, request: Request) -> None:
        if request.id in self._replies:
            raise RequestError(f"request {request.id!r} is already running")
        self.card.check(request)
        reply = self._replies[request.id] = self._reply_to(request)
        if request.grammar or request.interventions:
            threads = self._edit_thread if request.interventions else self._grammar_threads
            self._preparing[request.id] = threads.submit(self._prepare, reply)
        else:
            self._schedule(reply)

    def abort(self, request_id: str) -> None:
        reply = self._replies.pop(request_id, None)
        if preparation := self._preparing.pop(request_id, None):
            preparation.cancel()
        elif reply:
            for sequence in reply.sequences:
                self._scheduler.remove(sequence)

    def step(self) -> list[TokenEvent]:
        """A request's fault comes back as an event. An exception means the cache is lost: drop the engine."""
        if self._preparing:
            self._schedule_prepared()
        if self._speculates:
            self._draft()
        chunks = self._scheduler.schedule()
        if not chunks:
            return []
        hidden, states = self._model.runner.run(chunks)
        if len(states):
            self._read_lens(chunks, states)

        replies = {chunk.sequence: self._replies[chunk.sequence.id] for chunk in chunks}
        rows = [(chunk.sequence, position) for chunk in chunks for position in chunk.read_positions]
        scored = self._model.head.score(
            hidden, [replies[sequence].want(sequence, position) for sequence, position in rows]
        )
        for (sequence, position), scores in zip(rows, scored, strict=True):
            replies[sequence].read(sequence, position, scores)
        for chunk in chunks:
            self._scheduler.complete(chunk)

        events = []
        for reply in dict.fromkeys(replies.values()):
            reply.regroup(self._scheduler, replies)
            if event := reply.take_event():
                events.append(event)
                if event.finish_reason:
                    self.abort(event.request_id)
        return events

    def run_until_idle(self) -> dict[str, TokenEvent]:
        """Gives each request's events, joined into one."""
        joined: dict[str, TokenEvent] = {}
        while self.busy:
            for event in self.step():
                if (first := joined.setdefault(event.request_id, event)) is not event:
                    first.extend(event)
        return joined

    def _reply_to(self, request: Request) -> Reply:
        if request.question:
            return DecisionReply(request, self._model.code_head)
        return (GuidedReply if request.guidance else Reply)(request, self.card.stop_tokens)

    def _prepare(self, reply: Reply) -> None:
        """What may take seconds, on another thread, so that no step waits for it."""
        request, model = reply.request, self._model
        if request.grammar:
            reply.constraint = Constraint(model.grammar_vocabulary, request.grammar, request.generated)
        edits = model.editor.edits(request.interventions)
        for sequence in reply.sequences:
            sequence.edits = edits

    def _schedule(self, reply: Reply) -> None:
        for sequence in reply.sequences:
            self._scheduler.add(sequence)

    def _schedule_prepared(self) -> None:
        if len(self._preparing) == len(self._replies):  # nothing else to do
            wait(self._preparing.values(), timeout=0.01, return_when=FIRST_COMPLETED)
        for request_id in [id for id, preparation in self._preparing.items() if preparation.done()]:
            self._preparing.pop(request_id).result()
            self._schedule(self._replies[request_id])

    def _read_lens(self, chunks: list[Chunk], states: np.ndarray) -> None:
        watchers, sightings = [], []
        for chunk in chunks:
            reply = self._replies[chunk.sequence.id]
            for position in chunk.watched_positions:
                assert reply.request.watch
                watchers.append(reply)
                sightings.append(Sighting(reply.request.watch, position, chunk.sequence.tokens[position]))
        for reply, column in zip(watchers, self._model.lens.read(sightings, states), strict=True):
            reply.add_column(column)

    def _draft(self) -> None:
        for sequence in self._scheduler.running:
            share = speculation.SPARE_ROWS // max(len(self._replies), len(self._scheduler.running))
            if (limit := min(share - 1, self._replies[sequence.id].most_drafts)) > 0:
                sequence.drafts = speculation.draft(sequence.tokens, limit)

    @overload
    def generate(self, prompts: str, **settings: Any) -> Generation: ...
    @overload
    def generate(self, prompts: list[str], **settings: Any) -> list[Generation]: ...
    def generate(self, prompts: str | list[str], **settings: Any) -> Generation | list[Generation]:
        """Continue one prompt, or many as a batch. `generation.generate` lists the settings."""
        if isinstance(prompts, str):
            return generate(self, [prompts], **settings)[0]
        return generate(self, prompts, **settings)
