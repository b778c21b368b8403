"""The real supervisor, routers and API, around a stand-in for Ray Serve. Run it in virtual time.

The stand-in starts a replica once the node has its memory, and stops one once its streams have closed.
"""

import asyncio
import itertools
import pickle
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager

from deployments.lineup import Generation, Lineup
from deployments.router.fleet import Fleet
from deployments.router.roster import Roster
from deployments.settings import ModelSettings, Settings
from deployments.supervisor.room import Node
from deployments.supervisor.supervisor import Cluster, State, Supervisor
from gemma_engine.errors import ModelError
from tests.fake_engine import FakeEngine, FakeReplica
from tests.serve_app.api.client import serving_fleet

TICK_S = 0.1
_numbers = itertools.count()


def generation(id, memory=1, **fields):
    """Its name is its id up to any dash. An adapter's key is its place."""
    model = ModelSettings(model=id, name=id.partition("-")[0], **fields)
    return Generation(id=id, model=model, adapter_keys=model.adapters, cpus=1, memory=memory)


def load_fake(generation):
    """Its fingerprint is its generation's id, and an adapter's is its place."""
    if "broken" in generation.id:
        raise ModelError("the weights are damaged")
    engine = FakeEngine(fingerprint=generation.id)
    engine.change_adapters(engine.prepare_adapters(generation.adapters))
    return engine


class Service:
    def __init__(self, generations, memory, load, load_s, settings):
        self.replicas = defaultdict(dict)  # that are listed, by the generation's id and then their own
        self.started = []  # the generation's id, for each replica that ever began to load
        self.fleets = []
        self.apis = []
        self.silent = set()  # the numbers of routers that do not reach the supervisor
        self.free = memory
        self._nodes = [Node(100, memory)]
        self._load = load
        self._load_s = load_s
        self._settings = settings
        self._followers = defaultdict(list)
        self._starting = defaultdict(list)
        self._failures = {}
        self._tasks = []
        self._now = asyncio.get_running_loop().time
        self.deploy(*generations)
        self.supervisor = Supervisor(State.first(self.wanted), self._now())

    @property
    def api(self):
        return self.apis[0]

    def deploy(self, *generations, **settings):
        settings = Settings(models=[each.model for each in generations], **self._settings | settings)
        by_id = {each.id: each for each in generations}
        self.wanted = Lineup(id=str(next(_numbers)), settings=settings, generations=by_id)

    async def change(self, *generations, **settings):
        """Gives why it was refused, if it was."""
        self.deploy(*generations, **settings)
        await self.until(
            lambda: self.supervisor.state.latest_id == self.wanted.id and self.supervisor.has_settled
        )
        return self.supervisor.state.refusal

    def replace_supervisor(self):
        self.supervisor = Supervisor(pickle.loads(pickle.dumps(self.supervisor.state)), self._now())

    def running(self):
        return {id: len(replicas) for id, replicas in self.replicas.items() if replicas}

    def engine(self, id):
        return next(iter(self.replicas[id].values())).engine

    async def until(self, condition):
        async with asyncio.timeout(300):
            while not condition():
                await asyncio.sleep(TICK_S)

    async def start(self, stack):
        stack.callback(self._stop)
        self._spawn(self._reconcile())
        for number in range(self.wanted.settings.routers):
            roster = Roster(self.wanted.settings, self._connect)
            self.fleets.append(Fleet(roster, self._run_on_routers))
            self._spawn(roster.keep_in_step(lambda report, number=number: self._exchange(number, report)))
            await roster.has_table.wait()
            self.apis.append(await stack.enter_async_context(serving_fleet(self.fleets[-1])))
        for fleet in self.fleets:
            always = [each for each in fleet.roster.routed.values() if not each.model.on_demand]
            await self.until(
                lambda always=always: all(len(d.replicas.ready) == d.model.replicas for d in always)
            )

    def _spawn(self, work):
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    def _stop(self):
        for task in self._tasks:
            if task.done() and not task.cancelled():
                task.result()
            task.cancel()

    async def _run_on_routers(self, method, *arguments):
        return [method(fleet, *arguments) for fleet in self.fleets]

    async def _exchange(self, number, report):
        if number in self.silent:
            raise ConnectionError
        self.supervisor.hear(report, self._now())
        table = self.supervisor.state.table
        return table if table.number != report.table_number else None

    def _connect(self, dispatcher, stack):
        id = dispatcher.entry.generation.id
        self._followers[id].append(dispatcher)
        for replica_id, replica in self.replicas[id].items():
            dispatcher.replicas.add(replica_id, replica)

        @stack.callback
        def disconnect():
            self._followers[id].remove(dispatcher)
            for replica_id in self.replicas[id]:
                dispatcher.replicas.remove(replica_id)

    async def _reconcile(self):
        while True:
            cluster = Cluster(self._nodes, self._nodes, failures=dict(self._failures))
            if not (self.supervisor.state.orders and self.supervisor.has_nothing_to_do(self.wanted)):
                self.supervisor.decide(self.wanted, cluster, self._now())
            orders = self.supervisor.state.orders
            for id in {*orders, *self.replicas, *self._failures}:
                self._scale(id, orders.get(id))
            await asyncio.sleep(TICK_S)

    def _scale(self, id, order):
        count = (
            0 if not order else order.generation.model.replicas if order.replicas is None else order.replicas
        )
        starting = self._starting[id] = [task for task in self._starting[id] if not task.done()]
        if not count:
            self._failures.pop(id, None)
        if len(self.replicas[id]) + len(starting) > count:
            self._spawn(self._drain(id, *self.replicas[id].popitem())) if not starting else starting[
                -1
            ].cancel()
        elif len(self.replicas[id]) + len(starting) < count and id not in self._failures:
            starting.append(self._spawn(self._run_replica(order.generation)))

    async def _run_replica(self, generation):
        while self.free < generation.memory:
            await asyncio.sleep(TICK_S)
        self.free -= generation.memory
        self.started.append(generation.id)
        try:
            await asyncio.sleep(self._load_s)
            replica = FakeReplica(self._load(generation))
        except (ModelError, asyncio.CancelledError) as error:
            self.free += generation.memory
            self._failures |= {generation.id: str(error)} if isinstance(error, ModelError) else {}
            return
        replica.memory = generation.memory
        replica_id = str(next(_numbers))
        self.replicas[generation.id][replica_id] = replica
        for dispatcher in self._followers[generation.id]:
            dispatcher.replicas.add(replica_id, replica)

    def _drain(self, id, replica_id, replica):
        async def stop():
            await self.until(lambda: not replica.open_streams)
            replica.die()
            replica.thread.stop()
            self.free += replica.memory

        for dispatcher in self._followers[id]:
            dispatcher.replicas.remove(replica_id)
        return stop()


@asynccontextmanager
async def simulated_service(*generations, memory=100, load=load_fake, load_s=2, **settings):
    service = Service(generations, memory, load, load_s, settings)
    async with AsyncExitStack() as stack:
        await service.start(stack)
        yield service
