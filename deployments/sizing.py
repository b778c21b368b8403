"""Memory and cores of a replica: one arithmetic for `plan`, for Ray's resources and for the cache."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pydantic import ByteSize

from deployments.layouts import Layout, lay_out, useful_threads
from deployments.settings import LEAST_ROUTER_BYTES, ModelSettings, Settings
from gemma_engine.errors import ModelError
from gemma_engine.loading import Checkpoint, fetch, open_adapters, open_checkpoint
from gemma_engine.loading.draft import NoDraft
from gemma_engine.loading.memory_plan import MemoryPlan, plan_memory
from gemma_engine.loading.vision import TextOnly
from gemma_engine.models import PRESETS
from gemma_engine.system.topology import Topology, usable_cores

RAY_BYTES = 1 << 30  # Ray's own processes, a small object store and an idle router
ROUTER_SHARE = 1 / 8  # of a node's memory, for a router's requests
USUAL_ROUTER_BYTES = 2 << 30  # at most. It holds a request at any of the stated limits
RAY_KILLS_ABOVE = 0.95  # of a node's memory
UNLIMITED = 1 << 60


class NodePlan(NamedTuple):
    replicas: int
    threads: int
    memory_share: int | None  # these two of each replica
    memory: MemoryPlan


def router_bytes(ram: int) -> int:
    """What a router's requests may take by default, on a node with that much."""
    return min(max(LEAST_ROUTER_BYTES, int(ram * ROUTER_SHARE)), USUAL_ROUTER_BYTES)


def share_cores(settings: Settings) -> Settings:
    """Give the replicas whose `threads` is unset equal shares of the cores that the others leave here."""
    free = usable_cores() - sum(m.most_replicas * m.threads for m in settings.models if m.threads)
    sharers = sum(model.most_replicas for model in settings.models if not model.threads)
    models = [
        model if model.threads else model.model_copy(update={"threads": max(1, free // sharers)})
        for model in settings.models
    ]
    return settings.model_copy(update={"models": models})


def known_shape(model: ModelSettings) -> tuple[ModelSettings, Checkpoint] | None:
    """A checkpoint shaped like this model, and the settings to plan it with, if that takes no download."""
    if model.model.lower() in PRESETS and model.precision == "auto":
        model = model.model_copy(update={"precision": "bf16"})  # as their makers publish them
    return (model, checkpoint) if (checkpoint := _shape_at_hand(model.model)) else None


def with_memory_share(model: ModelSettings, ram: int, cores: int) -> ModelSettings:
    """A replica has as large a share of a node's memory as of its cores, unless it was given a size."""
    if model.memory_share or model.cache_bytes:
        return model
    share = _left_for_replicas(ram) * min(model.threads or cores, cores) // cores
    return model.model_copy(update={"memory_share": ByteSize(share) or None})


def plan_replica(model: ModelSettings, checkpoint: Checkpoint, ram: int) -> MemoryPlan:
    """One of `model.replicas` equal replicas that must share `ram` with each other and with Ray."""
    try:
        return _plan(model, checkpoint, _left_for_replicas(ram) // model.replicas)
    except ModelError as error:
        if model.replicas == 1:
            raise
        raise ModelError(f"{error} The memory is shared among {model.replicas} --replicas.") from None


def plan_node(model: ModelSettings, checkpoint: Checkpoint, ram: int, topology: Topology) -> NodePlan:
    """As many replicas as both the cores and the memory allow, with no cache cut short for another."""
    layout = _layout(model, checkpoint, ram, topology)
    model = with_memory_share(model.model_copy(update=layout._asdict()), ram, topology.usable_cores)
    return NodePlan(*layout, model.memory_share, plan_replica(model, checkpoint, ram))


def filling(
    model: ModelSettings, checkpoint: Checkpoint, ram: int, topology: Topology, neighbours: int = 0
) -> ModelSettings:
    """The replicas and threads that `plan` would give it here, less a replica's cores for each neighbour."""
    replicas, threads = _layout(model, checkpoint, ram, topology)
    replicas = max(1, replicas - neighbours)
    threads = max(1, min(threads, topology.usable_cores // (replicas + neighbours)))
    # It takes all the cores that it can see, so pinning crowds other containers no more than running does.
    pins = True if topology.is_shared and topology.quota is None else None
    return model.model_copy(update={"replicas": replicas, "threads": threads, "pin_cores": pins})


def most_replicas(model: ModelSettings, checkpoint: Checkpoint, ram: int) -> int:
    """That `ram` holds with no cache cut short, or else one."""
    return max(1, _left_for_replicas(ram) // _plan(model, checkpoint, UNLIMITED).total_bytes)


def pinned(model: ModelSettings, plan: MemoryPlan) -> ModelSettings:
    """Settings that give this plan on any node, so that every replica, and any replacement, is alike."""
    fixed = {"max_context": plan.context, "cache_bytes": plan.cache_bytes, "step_tokens": plan.step_tokens}
    if isinstance(plan.tower, TextOnly) and plan.tower.warning:
        fixed["images"] = False
    if isinstance(plan.draft, NoDraft) and plan.draft.warning:
        fixed["drafter"] = False
    return ModelSettings.model_validate(model.model_dump() | fixed)


def with_resources(model: ModelSettings) -> tuple[ModelSettings, dict[str, float]]:
    """What Ray should reserve for a replica. Shared weights count in full: it may be alone on its node."""
    resources: dict[str, float] = {"num_cpus": model.threads or 1}
    companions = filter(None, (model.draft_model, model.mmproj, *model.adapters.values()))
    if not (all(map(_is_at_hand, companions)) and (shape := known_shape(model))):
        return model, resources
    plan = _plan(*shape, UNLIMITED)
    # The cache's size stays open, so that each replica can let it grow into its own node.
    return pinned(model, plan).model_copy(update={"cache_bytes": model.cache_bytes}), resources | {
        "memory": plan.total_bytes
    }


def _layout(model: ModelSettings, checkpoint: Checkpoint, ram: int, topology: Topology) -> Layout:
    return lay_out(topology, useful_threads(checkpoint.config), most_replicas(model, checkpoint, ram))


def _is_at_hand(name: str) -> bool:
    return name.lower() in PRESETS or name.startswith("random:") or Path(name).expanduser().exists()


def _shape_at_hand(name: str) -> Checkpoint | None:
    if name.lower() in PRESETS:
        return replace(open_checkpoint(f"random:{name}"), source=name)
    return open_checkpoint(fetch(name)) if _is_at_hand(name) else None


def _plan(model: ModelSettings, checkpoint: Checkpoint, available: int) -> MemoryPlan:
    draft = (_shape_at_hand(name) or open_checkpoint(fetch(name))) if (name := model.draft_model) else None
    return plan_memory(
        checkpoint, model.engine_options, available, draft, open_adapters(model.adapters, checkpoint).values()
    )


def _left_for_replicas(ram: int) -> int:
    return max(0, int(ram * RAY_KILLS_ABOVE) - RAY_BYTES - router_bytes(ram))
