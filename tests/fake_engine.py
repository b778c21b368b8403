"""An engine whose tokens can be worked out by hand, and the router and API around it, without Ray.

Unless it is given a script, the engine is a parrot: it repeats the prompt after its BOS, over and over.
The token at position p of a sequence has the logprob -p / 8, and its alternatives are x, y, z, ... with
1, 2, 3, ... less.
"""

import asyncio
import math
import time
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from deployments.autoscaling import Backlog
from deployments.lineup import Generation
from deployments.replica.engine_thread import EngineThread
from deployments.router.dispatcher import Dispatcher
from deployments.router.fleet import Fleet
from deployments.router.metrics import Meter
from deployments.router.roster import Roster
from deployments.settings import Settings
from deployments.table import Entry
from gemma_engine.cache.prefix import marks_of
from gemma_engine.core.card import ModelCard
from gemma_engine.core.checks import check_prompt
from gemma_engine.errors import ModelError
from gemma_engine.loading import open_checkpoint
from gemma_engine.types import Defaults, EngineStats, Logprob, Sampling, TokenEvent
from tests.virtual_time import EngineTask, VirtualLoop

TOKENIZER = open_checkpoint("random:270m").tokenizer
BOS, EOS, END_OF_TURN = 2, 1, 106
CARD = ModelCard(
    tokenizer=TOKENIZER,
    vocab_size=512,
    context=256,
    defaults=Defaults(Sampling(temperature=0.7, top_k=64, top_p=0.95)),
    stop_tokens=frozenset({EOS, END_OF_TURN}),
    precision="q8",
    kernels="fake",
    fingerprint="fake-1",
)


class FakeEngine:
    def __init__(self, step_s=0.0, **card_fields):
        self.card = replace(CARD, **card_fields)
        self.step_s = step_s
        self.script = None  # tokens for every reply; an exception among them fails the request there
        self.steps_left = math.inf  # lower it to hold the engine still
        self.tokens_per_step = 1
        self.cached_tokens = 0
        self.crash = False  # the next step raises
        self.poison = None  # a token: every step raises while a prompt that holds it is running
        self.progress = self.preemptions = 0
        self.prompt_progress = []
        self.marks = set()  # of all the prompts that it has been given
        self.requests = []  # all that were ever added
        self.aborted = []
        self.running = {}

    def say(self, text, *ending):
        self.script = [*TOKENIZER.encode(text), *ending]

    @property
    def busy(self):
        return bool(self.running)

    @property
    def stats(self):
        return EngineStats(len(self.running), 0, 1000, 1000 - len(self.running), self.preemptions)

    def cached_marks(self):
        return set(self.marks)

    def add(self, request):
        check_prompt(self.card, request.prompt, request.max_tokens)
        self.requests.append(request)
        self.marks.update(marks_of(request))
        self.running[request.id] = (request, list(request.generated))

    def cap_memory(self, memory):
        self.memory_cap = memory

    def prepare_adapters(self, places):
        if "damaged" in places.values():
            raise ModelError("the adapter is damaged")
        return {key: replace(CARD, adapter=place, fingerprint=place) for key, place in places.items()}

    def change_adapters(self, cards):
        self.card = replace(self.card, adapters=cards)
        return []

    def abort(self, request_id):
        if self.running.pop(request_id, None):
            self.aborted.append(request_id)

    def step(self):
        if self.crash or any(self.poison in request.prompt for request, _ in self.running.values()):
            raise RuntimeError("the step failed")
        if self.steps_left <= 0:
            time.sleep(0.001)
            return []
        self.steps_left -= 1
        time.sleep(self.step_s)
        events = [self._advance(*sequence) for sequence in self.running.values()]
        for event in events:
            if event.finish_reason:
                del self.running[event.request_id]
        return events

    def _advance(self, request, reply):
        event = TokenEvent(request.id, cached_tokens=self.cached_tokens)
        if request.prompt_logprobs and not reply:
            event.prompt_logprobs = [
                _logprob(request, token, position) for position, token in enumerate(request.prompt[1:], 1)
            ]
        source = self.script or request.prompt[1:] or request.prompt
        for _ in range(min(self.tokens_per_step, request.max_tokens - len(reply))):
            token = source[len(reply) % len(source)]
            if isinstance(token, Exception):
                return replace(event, finish_reason="error", error=str(token))
            if request.logprobs is not None:
                event.logprobs.append(_logprob(request, token, len(request.prompt) + len(reply)))
            event.tokens.append(token)
            reply.append(token)
            if token in self.card.stop_tokens and not request.ignore_eos:
                return replace(event, finish_reason="stop")
        return replace(event, finish_reason="length" if len(reply) == request.max_tokens else None)


def _logprob(request, token, position):
    ranked = [token, *(other for other in TOKENIZER.encode("xyzABCDEFGHIJKLMNOPQ") if other != token)]
    top = tuple((other, -position / 8 - rank) for rank, other in enumerate(ranked[: request.logprobs]))
    return Logprob(-position / 8, top)


class FakeReplica:
    """A link to a real engine thread in this process. It records the batches, and can die."""

    def __init__(self, engine, coalesce_s=0.0):
        self.engine = engine
        self.batches = []
        self.uploads = []
        self.open_streams = 0
        self.dead = False
        self.backlog = Backlog()
        loop = asyncio.get_running_loop()
        self._death = asyncio.Event()
        kind = EngineTask if isinstance(loop, VirtualLoop) else EngineThread
        self.thread = kind(lambda: engine, lambda _: loop.call_soon_threadsafe(self.die), coalesce_s)

    def die(self):
        self.dead = True
        self._death.set()

    def revive(self):
        self.dead = False
        self._death.clear()

    async def describe(self, wanted):
        return await self._unless_dead(self.thread.describe(wanted))

    async def stream(self, stream_id, batch):
        self.batches.append(batch)
        self.open_streams += 1
        try:
            async with aclosing(self.thread.stream(stream_id, batch)) as messages:
                while True:
                    yield await self._unless_dead(anext(messages))
        finally:
            self.open_streams -= 1

    async def submit(self, stream_id, batch):
        self.batches.append(batch)
        await self._unless_dead(self.thread.submit(stream_id, batch))

    async def upload(self, stream_id, parcels):
        self.uploads += filter(None, parcels.values())
        await self._unless_dead(self.thread.upload(stream_id, parcels))

    async def isolate(self, stream_id, is_wanted):
        return await self._unless_dead(self.thread.isolate(stream_id, is_wanted))

    async def abort(self, request_ids):
        await self._unless_dead(self.thread.abort(request_ids))

    async def stats(self):
        return await self._unless_dead(self.thread.stats())

    async def take_increments(self):
        return await self._unless_dead(self.thread.take_increments())

    async def cached_marks(self):
        return await self._unless_dead(self.thread.cached_marks())

    async def report_backlog(self, router_id, sequences):
        self.backlog.report(router_id, sequences)

    async def _unless_dead(self, call):
        tasks = [asyncio.ensure_future(call), asyncio.ensure_future(self._death.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if self.dead:
            raise ConnectionError("the replica is dead")
        return tasks[0].result()


def generation_of(model):
    """Its adapters' keys are their names."""
    keys = {name: name for name in model.adapters}
    return Generation(id=model.served_name, model=model, adapter_keys=keys, cpus=1, memory=0)


def fleet_of(*dispatchers, run_on_routers=None, **settings):
    """With no supervisor."""
    roster = Roster(Settings(models=[{"model": "fake"}], **settings), connect=None)
    roster.dispatchers = roster.routed = {each.name: each for each in dispatchers}
    roster.meters = {each.name: each.meter for each in dispatchers}
    return Fleet(roster, run_on_routers)


@asynccontextmanager
async def fake_dispatcher(*engines, name="fake", wait_s=0.001, max_batch=64, autoscaling=None, **settings):
    """A dispatcher, and a ready replica for each engine, with the ids "0", "1", ..."""
    model = {
        "model": name,
        "max_batch": max_batch,
        "replicas": max(1, len(engines)),
        "autoscaling": autoscaling,
    }
    model["adapters"] = {adapter: adapter for engine in engines for adapter in engine.card.adapters}
    settings = Settings(models=[model], batch_wait_ms=1000 * wait_s, **settings)
    entry = Entry(generation_of(settings.models[0]), model["adapters"])
    dispatcher = Dispatcher(entry, 0, settings, Meter(name), lambda: None)
    replicas = [FakeReplica(engine) for engine in engines]
    for number, replica in enumerate(replicas):
        dispatcher.replicas.add(str(number), replica)
    await until(lambda: len(dispatcher.replicas.ready) == len(replicas))
    try:
        yield dispatcher, replicas
    finally:
        for replica_id in list(dispatcher.replicas._connections):
            dispatcher.replicas.remove(replica_id)
        for replica in replicas:
            replica.thread.stop()


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.001)


def counted(dispatcher, metric):
    return next(each for each in dispatcher.meter.collect() if each.name == metric).samples[0].value
