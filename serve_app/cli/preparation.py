"""From the settings that were given to those that run on this machine, at the start and at every reload."""

from typing import NamedTuple, Self

from pydantic import ByteSize

from deployments.division import Planned
from deployments.lineup import generation_id, with_live_fields
from deployments.settings import ModelSettings, Settings
from deployments.sizing import left_for_replicas, router_bytes, share_cores
from gemma_engine.loading import open_checkpoint
from gemma_engine.system.memory import available_memory
from serve_app.cli.console import UsageError
from serve_app.cli.preflight import Route, find_adapters, find_model, plan_models


class Memory(NamedTuple):
    """As it was at the start. What is available later depends on the service itself."""

    ram: int  # less what the router takes beyond its usual share, which every plan leaves room for
    for_router: ByteSize

    @classmethod
    def now(cls, given: Settings) -> Self:
        available = available_memory()
        usual = router_bytes(available)
        for_router = ByteSize(given.router_bytes or usual)
        return cls(available - max(0, for_router - usual), for_router)

    @property
    def for_replicas(self) -> int:
        return left_for_replicas(self.ram)


class Prepared(NamedTuple):
    given: Settings  # with any layout that was chosen for it
    plans: dict[str, Planned]  # by the `generation_id` of what was given
    routes: dict[str, Route]  # likewise
    memory: Memory

    @property
    def settings(self) -> Settings:
        models = [plan.model for plan in self.plans.values()]
        return self.given.model_copy(update={"models": models, "router_bytes": self.memory.for_router})


def prepare(given: Settings, memory: Memory, fills_machine: bool, may_fall_back: bool = False) -> Prepared:
    prepared = _prepare(given, Prepared(given, {}, {}, memory), fills_machine, may_fall_back)
    if not fills_machine:
        return prepared
    models = list(map(_laid_out_as, given.models, prepared.plans.values()))
    ids = list(map(generation_id, models))
    return prepared._replace(
        given=given.model_copy(update={"models": models}),
        plans=dict(zip(ids, prepared.plans.values(), strict=True)),
        routes=dict(zip(ids, prepared.routes.values(), strict=True)),
    )


def prepare_again(given: Settings, running: Prepared) -> Prepared:
    """A model whose files and options are as they were keeps its plan, and so its replicas."""
    before = running.given.fixed_for_routers
    if changed := [name for name, value in given.fixed_for_routers.items() if value != before[name]]:
        raise UsageError(f"it takes a restart to change {', '.join(changed)}")
    return _prepare(given, running)


def _prepare(
    given: Settings, running: Prepared, fills_machine: bool = False, may_fall_back: bool = False
) -> Prepared:
    ids = list(map(generation_id, given.models))
    models = dict(zip(ids, given.models if fills_machine else share_cores(given.models), strict=True))
    kept = {id: _continued(running.plans[id], models[id]) for id in ids if id in running.plans}
    found = {
        id: find_model(models[id], running.memory.ram, may_fall_back and id == ids[0])
        for id in ids
        if id not in kept
    }
    planned = plan_models(
        [each.shape for each in found.values()], running.memory.ram, fills_machine, list(kept.values())
    )
    plans = dict(zip([*found, *kept], planned, strict=True))
    return running._replace(
        given=given,
        plans={id: plans[id] for id in ids},
        routes={id: found[id].route if id in found else running.routes[id] for id in ids},
    )


def _continued(plan: Planned, later: ModelSettings) -> Planned:
    if later.adapters:
        later = later.model_copy(update={"adapters": find_adapters(later, open_checkpoint(plan.model.model))})
    return plan._replace(model=with_live_fields(plan.model, later))


def _laid_out_as(model: ModelSettings, plan: Planned) -> ModelSettings:
    return model.model_copy(update=plan.model.model_dump(include={"replicas", "threads", "pin_cores"}))
