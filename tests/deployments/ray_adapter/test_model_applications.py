"""A supervisor's applications, over a Serve that is only a set of names."""

from types import SimpleNamespace

import pytest

from deployments.lineup import line_up
from deployments.ray_adapter import model_applications
from deployments.ray_adapter.model_applications import ModelApplications
from deployments.settings import Settings
from deployments.supervisor.supervisor import Order, State


@pytest.fixture
def running(monkeypatch):
    names = {"gemma-2-of-another-owner": None}
    stored = {}
    serve = SimpleNamespace(
        status=lambda: SimpleNamespace(applications=names), delete=lambda name, **_: names.pop(name)
    )
    internals = SimpleNamespace(
        deploy=lambda _, name: names.setdefault(name),
        remember=stored.__setitem__,
        recall=stored.get,
        forget=lambda key: stored.pop(key, None),
    )
    monkeypatch.setattr(model_applications, "serve", serve)
    monkeypatch.setattr(model_applications, "internals", internals)
    monkeypatch.setattr(ModelApplications, "_bind", lambda *_: None)
    return names


def state_with(*names):
    lineup = line_up(Settings(models=[{"model": "random:270m", "name": name} for name in names]))
    state = State.first(lineup)
    state.orders = {id: Order(generation, None) for id, generation in lineup.generations.items()}
    return state


def test_a_successor_deletes_the_model_that_a_dead_supervisor_had_only_decided_to_retire(running):
    ModelApplications("gemma", None).carry_out(state_with("stays", "retired"))
    assert len(running) == 3

    successor = ModelApplications("gemma", None)
    assert successor.take_over()
    successor.carry_out(state := state_with("stays"))
    assert set(running) == {"gemma-2-of-another-owner", *(f"gemma-{id}" for id in state.orders)}

    successor.delete_all()
    assert not ModelApplications("gemma", None).take_over()
