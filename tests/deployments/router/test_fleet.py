import pickle

from tests.fake_engine import FakeEngine, FakeReplica, fake_dispatcher, fleet_of, until
from tests.virtual_time import in_virtual_time


@in_virtual_time
async def test_replicas_that_come_and_go_are_counted_once_and_leave_nothing_behind():
    async def run_on_routers(method, *arguments):
        sizes.append(len(pickle.dumps(arguments)))
        return [method(router, *arguments) for router in routers]

    async with fake_dispatcher() as (first, _), fake_dispatcher() as (second, _):
        routers = [fleet_of(each, run_on_routers=run_on_routers) for each in (first, second)]
        sizes = []
        largest = []
        for number in range(1, 6):
            engine = FakeEngine()
            engine.preemptions = 3
            replica = FakeReplica(engine)
            for dispatcher in (first, second):
                dispatcher.replicas.add(str(number), replica)
            await until(lambda: first.replicas.ready and second.replicas.ready)
            for router in routers:
                total = f'vllm:num_preemptions_total{{model_name="fake"}} {3.0 * number}'
                assert total in (await router.metrics()).decode()
            largest.append(max(sizes))
            for dispatcher in (first, second):
                dispatcher.replicas.remove(str(number))
            await until(lambda: not (first.replicas.ready or second.replicas.ready))
            replica.thread.stop()
    assert largest[-1] == largest[1]
