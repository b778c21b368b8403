import asyncio
from types import SimpleNamespace

import pytest

from deployments import autoscaling
from deployments.ray_adapter.scaling import scale_by_sequences
from deployments.router import fleet
from tests.deployments.router.clients import held_engine, request
from tests.fake_engine import fake_dispatcher, fleet_of, until


async def test_replicas_hear_of_what_waits_in_every_router_until_it_is_gone(monkeypatch):
    monkeypatch.setattr(fleet, "BACKLOG_PERIOD_S", 0.01)
    monkeypatch.setattr(autoscaling, "REPORT_LIFE_S", 0.5)
    engines = held_engine(), held_engine()
    async with fake_dispatcher(*engines, max_batch=1, autoscaling={"max_replicas": 3}) as (
        dispatcher,
        replicas,
    ):
        routers = [asyncio.create_task(fleet_of(dispatcher).report_backlogs()) for _ in range(2)]
        with dispatcher.submit([request(str(number)) for number in range(7)]):
            await until(lambda: [replica.backlog.total() for replica in replicas] == [5, 5])
        await until(lambda: [replica.backlog.total() for replica in replicas] == [0, 0])
        for router in routers:
            router.cancel()


@pytest.mark.parametrize(("loads", "replicas"), [({"a": 30, "b": 35}, 3), ({"a": 4, "b": 0}, 1), ({}, 2)])
def test_the_policy_divides_sequences_by_the_target_and_holds_still_without_reports(loads, replicas):
    context = SimpleNamespace(
        aggregated_metrics={autoscaling.LOAD: loads},
        config=SimpleNamespace(target_ongoing_requests=32),
        target_num_replicas=2,
    )
    assert scale_by_sequences(context) == (replicas, {})
