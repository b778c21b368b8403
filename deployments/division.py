"""How one node's cores and memory are divided among the models that it serves."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import ByteSize

from deployments.layouts import lay_out, useful_threads
from deployments.settings import ModelSettings
from deployments.sizing import (
    UNLIMITED,
    at_once,
    left_for_replicas,
    most_replicas,
    plan_replica,
    plan_within,
    share_cores,
    with_memory_share,
)
from gemma_engine.errors import ModelError
from gemma_engine.loading import Checkpoint
from gemma_engine.loading.memory_plan import MemoryPlan
from gemma_engine.system.memory import GIB
from gemma_engine.system.topology import Topology

_STEPS = 1000  # from one of a model's needs to the next
_WHOLE_CONTEXT = _STEPS
_ALL_IT_CAN_USE = 3 * _STEPS


class Shape(NamedTuple):
    model: ModelSettings
    checkpoint: Checkpoint


class Planned(NamedTuple):
    model: ModelSettings
    memory: MemoryPlan  # of each replica


class _Appetite(NamedTuple):
    model: ModelSettings
    needs: Sequence[int]  # a replica's `Needs`, and then what it would fill with earlier prompts

    def at(self, level: int) -> int:
        return int(np.interp(level / _STEPS, range(len(self.needs)), self.needs))


def fill_cores(shapes: Sequence[Shape], ram: int, topology: Topology) -> list[Shape]:
    """Each gets a share of the replicas that it would have alone; an embedding model, one's cores."""
    large = [each for each in shapes if not each.checkpoint.embedder] or shapes
    sharers = at_once((each.model, 1) for each in large)
    neighbours = at_once((each.model, 1) for each in shapes if each not in large)
    laid_out = [
        filling(*each, ram, topology, neighbours, sharers) if each in large else each.model for each in shapes
    ]
    models = share_cores(laid_out, topology.usable_cores)
    return [Shape(model, each.checkpoint) for model, each in zip(models, shapes, strict=True)]


def filling(
    model: ModelSettings,
    checkpoint: Checkpoint,
    ram: int,
    topology: Topology,
    neighbours: int = 0,
    sharers: int = 1,
) -> ModelSettings:
    """A model on demand gets one replica, so that it wakes sooner, and leaves room for others."""
    replicas, threads = lay_out(
        topology, useful_threads(checkpoint.config), most_replicas(model, checkpoint, ram)
    )
    replicas = max(1, (replicas - neighbours) // sharers)
    threads = max(1, min(threads, topology.usable_cores // (replicas * sharers + neighbours)))
    # It takes all the cores that it can see, so pinning crowds other containers no more than running does.
    pins = True if topology.is_shared and topology.quota is None else None
    layout = {"replicas": 1 if model.on_demand else replicas, "threads": threads, "pin_cores": pins}
    return model.model_copy(update=layout)


def divide_memory(
    shapes: Sequence[Shape], ram: int, cores: int, kept: Sequence[Planned] = ()
) -> list[Planned]:
    """Each gets the same part of what it could use. Those that run already are `kept`, and come last.

    Models on demand share like the others if all then have their whole contexts. Otherwise they take turns.
    """
    shapes = [Shape(with_memory_share(model, ram, cores), checkpoint) for model, checkpoint in shapes]
    if len(shapes) == 1 and not kept:
        return [Planned(model, plan_replica(model, checkpoint, ram)) for model, checkpoint in shapes]
    appetites = [*map(_appetite, shapes), *map(_kept_appetite, kept)]
    room = left_for_replicas(ram)
    take_turns = _total(appetites, _WHOLE_CONTEXT, take_turns=False) > room
    level = _highest_level(appetites, room, take_turns)
    if level < 0:
        raise _too_little(appetites, room, has_kept=bool(kept))
    for_turns = room - _total([each for each in appetites if not each.model.on_demand], level, take_turns)

    def allowed(appetite: _Appetite) -> int:
        """One that has the rest to itself need not go short because a larger one does."""
        is_alone = take_turns and appetite.model.on_demand
        return appetite.at(_highest_level([appetite], for_turns, take_turns) if is_alone else level)

    allowances = list(map(allowed, appetites))
    return [*map(_plan, shapes, allowances), *map(_capped, kept, allowances[len(shapes) :])]


def _highest_level(appetites: Sequence[_Appetite], room: int, take_turns: bool) -> int:
    """That fits, or -1."""
    levels = range(_ALL_IT_CAN_USE + 1)
    return bisect.bisect(levels, room, key=lambda level: _total(appetites, level, take_turns)) - 1


def _appetite(shape: Shape) -> _Appetite:
    needs = plan_within(*shape, UNLIMITED).needs
    return _Appetite(shape.model, [*needs, max(needs.whole_batch, shape.model.memory_share or 0)])


def _kept_appetite(plan: Planned) -> _Appetite:
    """Only its room for earlier prompts can shrink."""
    model, memory = plan
    share = min(model.memory_share or 0, model.memory_cap or UNLIMITED)
    return _Appetite(model, [*[memory.total_bytes] * len(memory.needs), max(memory.total_bytes, share)])


def _capped(plan: Planned, allowed: int) -> Planned:
    if allowed >= (plan.model.memory_share or 0):
        return plan
    return plan._replace(model=plan.model.model_copy(update={"memory_cap": ByteSize(allowed)}))


def _total(appetites: Sequence[_Appetite], level: int, take_turns: bool) -> int:
    amounts = [(each.model, each.model.replicas * each.at(level)) for each in appetites]
    return at_once(amounts) if take_turns else sum(amount for _, amount in amounts)


def _plan(shape: Shape, allowed: int) -> Planned:
    model = shape.model
    if model.memory_share:
        model = model.model_copy(update={"memory_share": ByteSize(min(model.memory_share, allowed))})
    return Planned(model, plan_within(model, shape.checkpoint, allowed))


def _too_little(appetites: Sequence[_Appetite], room: int, has_kept: bool) -> ModelError:
    needs = ", ".join(
        f"{each.model.served_name} {each.model.replicas * each.at(0) / GIB:.1f}" for each in appetites
    )
    remedy = "Choose a lower --precision or fewer --replicas, or let them take turns with --on-demand."
    if has_kept:
        remedy += " A model that runs keeps its cache, unless you give it a smaller cache_bytes."
    return ModelError(
        f"Too little memory: the models need {_total(appetites, 0, take_turns=True) / GIB:.1f} GiB at once "
        f"({needs}), and {room / GIB:.1f} GiB are available. {remedy}"
    )
