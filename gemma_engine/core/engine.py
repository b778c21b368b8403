"""The engine: requests go in, and each `step` moves all of them forward."""

from __future__ import annotations

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, overload

import numpy as np

from gemma_engine import speculation
from gemma_engine.cache.manager import CacheManager
from gemma_engine.core.ablated_reply import AblatedReply
from gemma_engine.core.budget import Pacer
from gemma_engine.core.decision_reply import DecisionReply
from gemma_engine.core.embedding_reply import EmbeddingReply
from gemma_engine.core.generation import Generation, generate
from gemma_engine.core.guided_reply import GuidedReply
from gemma_engine.core.image_encoder import ImageEncoder
from gemma_engine.core.loaded_model import LoadedModel, load_model
from gemma_engine.core.reply import Reply, StepResult
from gemma_engine.core.scheduler import Scheduler
from gemma_engine.errors import RequestError
from gemma_engine.loading.memory_plan import kept_soft_tokens
from gemma_engine.readouts.codes import CodeHead
from gemma_engine.sampling.constraint import Constraint
from gemma_engine.speculation import Drafter, DraftRequest, PromptLookup
from gemma_engine.types import Chunk, EngineOptions, EngineStats, Request, SequenceId, StepPlan, TokenEvent


class Engine:
    """Use `Engine.load`, and then one thread at a time."""

    def __init__(self, model: LoadedModel, options: EngineOptions) -> None:
        self.card = model.card
        self._model = model
        self._adapter_numbers = {name: number for number, name in enumerate((None, *self.card.adapters))}
        may_guess = options.speculation and not model.runner.config.is_recurrent  # a state cannot be rewound
        self._drafter: Drafter | None = model.draft or (PromptLookup() if may_guess else None)
        self._cache = CacheManager(model.layout, options)
        self._pacer = Pacer(model.runner.config, options.token_gap_ms / 1000)
        self._images = ImageEncoder(model.tower, kept_soft_tokens(options)) if model.tower else None
        self._soft_tokens = self._images.soft_tokens if self._images else {}
        self._scheduler = Scheduler(
            self._cache, options.max_batch, options.step_tokens, self._pacer, self._soft_tokens
        )
        self._step_seconds = 0.0  # of the last one
        self._step_tokens = options.step_tokens
        self._replies: dict[str, Reply] = {}
        # Apart, so that no grammar queues behind a large model's edits, which take seconds.
        self._grammar_threads, self._edit_thread = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._preparing: dict[str, Future[None]] = {}
        self._reserve_unused_memory()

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
            pages=self._cache.pages,
            free_pages=self._cache.free_pages,
            preemptions=self._scheduler.preemptions,
            encoded_views=self._images.views if self._images else 0,
        )

    @property
    def progress(self) -> int:
        """Changes all through a step, however long, unless it hangs. Any thread may read this one."""
        return self._model.ops.progress()

    def add(self, request: Request) -> None:
        if request.id in self._replies:
            raise RequestError(f"request {request.id!r} is already running")
        self.card.of(request.adapter).check(request)
        reply = self._replies[request.id] = self._reply_to(request)
        has_edits = request.interventions or request.workspace_off
        if request.grammar or has_edits:
            threads = self._edit_thread if has_edits else self._grammar_threads
            self._preparing[request.id] = threads.submit(self._prepare, reply)
        else:
            self._schedule(reply)

    def abort(self, request_id: str) -> None:
        reply = self._replies.pop(request_id, None)
        if preparation := self._preparing.pop(request_id, None):
            preparation.cancel()
        elif reply:
            for id in reply.scheduled:
                self._scheduler.remove(id)
                if self._drafter:
                    self._drafter.forget(id)

    def step(self) -> list[TokenEvent]:
        """A request's fault comes back as an event. An exception means the cache is lost: drop the engine."""
        if self._preparing:
            self._schedule_prepared()
        if self._images:
            self._images.work(self._scheduler.running, self._seconds_for_images())
        started, self._step_seconds = time.monotonic(), 0.0
        plan = self._scheduler.schedule(
            self._drafter.propose(self._draft_requests()) if self._drafter else {}
        )
        if not plan:
            return []
        results = self._read(plan, self._run(plan))
        self._update(plan, results)
        self._step_seconds = time.monotonic() - started
        self._pacer.learn(self._scheduler.budget.spent, self._step_seconds)
        self._reserve_unused_memory()
        return [result.event for result in results if result.event]

    def run_until_idle(self) -> dict[str, TokenEvent]:
        """Gives each request's events, joined into one."""
        joined: dict[str, TokenEvent] = {}
        while self.busy:
            for event in self.step():
                if (first := joined.setdefault(event.request_id, event)) is not event:
                    first.extend(event)
        return joined

    def _seconds_for_images(self) -> float:
        """What the last step left of a full one. If steps are full, the tower gets a third of the time."""
        return max(self._pacer.seconds_for(self._step_tokens) - self._step_seconds, self._step_seconds / 2)

    def _reply_to(self, request: Request) -> Reply:
        model, two_way = self._model, bool(self._model.runner.config.longest_block)
        if embedder := self.card.embedder:
            return EmbeddingReply(request, embedder, model.dense, two_way)
        if request.question:
            tokens, cap = list(request.question.tokens), model.runner.config.logit_cap
            head = CodeHead(tokens, model.head.rows(tokens), logit_cap=cap) if tokens else model.code_head
            return DecisionReply(request, head, two_way and self.card.only_decides)
        stop_tokens = self.card.of(request.adapter).stop_tokens
        if request.workspace_off:
            return AblatedReply(request, stop_tokens, model.editor)
        if request.guidance:
            return GuidedReply(request, stop_tokens, two_way, model.head.sample)
        return Reply(request, stop_tokens, two_way)

    def _prepare(self, reply: Reply) -> None:
        """What may take seconds, on another thread, so that no step waits for it."""
        request, model = reply.request, self._model
        if request.grammar:
            vocabulary = model.grammar_vocabularies[self.card.of(request.adapter).stop_tokens]
            reply.constraint = Constraint(vocabulary, request.grammar, request.generated)
        if request.workspace_off:
            model.editor.prepare_for_spans(request.workspace_off.jacobian)
        if reply.probe:
            reply.probe.edits = model.editor.edits(request.interventions)

    def _schedule(self, reply: Reply) -> None:
        for sequence in reply.first_sequences():
            self._scheduler.add(sequence)

    def _schedule_prepared(self) -> None:
        if len(self._preparing) == len(self._replies):  # nothing else to do
            wait(self._preparing.values(), timeout=0.01, return_when=FIRST_COMPLETED)
        for request_id in [id for id, preparation in self._preparing.items() if preparation.done()]:
            self._preparing.pop(request_id).result()
            self._schedule(self._replies[request_id])

    def _reserve_unused_memory(self) -> None:
        draft = self._model.draft
        self._model.reservation.resize(self._cache.unused_bytes + (draft.unused_bytes if draft else 0))

    def _draft_requests(self) -> dict[SequenceId, DraftRequest]:
        """The spare rows are shared out, so a large batch drafts nothing."""
        running, wanted = self._scheduler.running, {}
        spare = min(speculation.SPARE_ROWS, self._step_tokens) // max(1, len(self._replies), len(running)) - 1
        for sequence in running:
            reply = self._replies[sequence.id.request]
            if sequence.is_decoding and (limit := min(spare, reply.most_drafts)) > 0:
                tables = self._cache.page_tables(sequence)
                wanted[sequence.id] = DraftRequest(reply.request, sequence.tokens, limit, reply.state, tables)
        return wanted

    def _run(self, plan: StepPlan) -> np.ndarray:
        """Gives the head's input for each wanted output."""
        probed = [
            (chunk, probe)
            for chunk in plan
            if (probe := self._replies[chunk.sequence.request].probe_of(chunk.sequence))
        ]
        hooks = {chunk.sequence: probe.hooks(chunk) for chunk, probe in probed}
        adapters = {
            chunk.sequence: self._adapter_numbers[self._replies[chunk.sequence.request].request.adapter]
            for chunk in plan
        }
        hidden, captured = self._model.runner.run(plan, hooks, adapters, self._soft_tokens)
        self._model.weights.release_rows()
        if len(captured):
            self._model.lens.read(probed, captured)
        return hidden

    def _read(self, plan: StepPlan, hidden: np.ndarray) -> list[StepResult]:
        chunks: dict[Reply, list[Chunk]] = {}
        rows = []
        for chunk in plan:
            reply = self._replies[chunk.sequence.request]
            chunks.setdefault(reply, []).append(chunk)
            rows += [(reply, chunk, position) for position in chunk.outputs]
        wanted = [reply.logits_for(chunk, position) for reply, chunk, position in rows]
        for (reply, chunk, position), scores in zip(
            rows, self._model.head.score(hidden, wanted), strict=True
        ):
            reply.read(chunk, position, scores)
        return [reply.end_step(own) for reply, own in chunks.items()]

    def _update(self, plan: StepPlan, results: list[StepResult]) -> None:
        self._scheduler.update(plan, {id: new for result in results for id, new in result.new_tokens.items()})
        for event, _, leaving, joining in results:
            for id in leaving:
                self._scheduler.remove(id)
            for sequence in joining:
                self._scheduler.add(sequence)
            if event and event.finish_reason:
                self.abort(event.request_id)

    @overload
    def generate(self, prompts: str, **settings: Any) -> Generation: ...
    @overload
    def generate(self, prompts: list[str], **settings: Any) -> list[Generation]: ...
    def generate(self, prompts: str | list[str], **settings: Any) -> Generation | list[Generation]:
        """Continue one prompt, or many as a batch. `generation.generate` lists the settings."""
        if isinstance(prompts, str):
            return generate(self, [prompts], **settings)[0]
        return generate(self, prompts, **settings)
