"""Memory and cores of a replica: one arithmetic for `plan`, for Ray's resources and for the cache."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ByteSize

from deployments.settings import LEAST_ROUTER_BYTES, ModelSettings
from gemma_engine.errors import ModelError
from gemma_engine.loading import Checkpoint, fetch, open_adapters, open_checkpoint
from gemma_engine.loading.draft import NoDraft
from gemma_engine.loading.memory_plan import MemoryPlan, plan_memory
from gemma_engine.loading.towers import NoTower
from gemma_engine.models import PRESETS
from gemma_engine.system.topology import usable_cores

RAY_BYTES = 1 << 30  # Ray's own processes, a small object store and an idle router
ROUTER_SHARE = 1 / 8  # of a node's memory, for a router's requests
USUAL_ROUTER_BYTES = 2 << 30  # at most. It holds a request at any of the stated limits
RAY_KILLS_ABOVE = 0.95  # of a node's memory
UNLIMITED = 1 << 60


def router_bytes(ram: int) -> int:
    """What a router's requests may take by default, on a node with that much."""
    return min(max(LEAST_ROUTER_BYTES, int(ram * ROUTER_SHARE)), USUAL_ROUTER_BYTES)


def share_cores(models: Sequence[ModelSettings], cores: int | None = None) -> list[ModelSettings]:
    """Give the replicas whose `threads` is unset equal shares of the cores that the others leave here."""
    taken = at_once((model, model.most_replicas * model.threads) for model in models if model.threads)
    sharers = at_once((model, model.most_replicas) for model in models if not model.threads)
    share = max(1, ((cores or usable_cores()) - taken) // max(1, sharers))
    return [model if model.threads else model.model_copy(update={"threads": share}) for model in models]


def at_once(amounts: Iterable[tuple[ModelSettings, int]]) -> int:
    """What models take together, if those on demand take turns."""
    in_turn = always = 0
    for model, amount in amounts:
        if model.on_demand:
            in_turn = max(in_turn, amount)
        else:
            always += amount
    return always + in_turn


def known_shape(model: ModelSettings) -> tuple[ModelSettings, Checkpoint] | None:
    """A checkpoint shaped like this model, and the settings to plan it with, if that takes no download."""
    if model.model.lower() in PRESETS and model.precision == "auto":
        model = model.model_copy(update={"precision": "bf16"})  # as their makers publish them
    return (model, checkpoint) if (checkpoint := _shape_at_hand(model.model)) else None


def with_memory_share(model: ModelSettings, ram: int, cores: int) -> ModelSettings:
    """A replica has as large a share of a node's memory as of its cores, unless it was given a size."""
    if model.memory_share or model.cache_bytes:
        return model
    share = left_for_replicas(ram) * min(model.threads or cores, cores) // cores
    return model.model_copy(update={"memory_share": ByteSize(share) or None})


def plan_replica(model: ModelSettings, checkpoint: Checkpoint, ram: int) -> MemoryPlan:
    """One of `model.replicas` equal replicas that must share `ram` with each other and with Ray."""
    try:
        return plan_within(model, checkpoint, left_for_replicas(ram) // model.replicas)
    except ModelError as error:
        if model.replicas == 1:
            raise
        raise ModelError(f"{error} The memory is shared among {model.replicas} --replicas.") from None


def most_replicas(model: ModelSettings, checkpoint: Checkpoint, ram: int) -> int:
    """That `ram` holds with no cache cut short, or else one."""
    return max(1, left_for_replicas(ram) // plan_within(model, checkpoint, UNLIMITED).total_bytes)


def pinned(model: ModelSettings, plan: MemoryPlan) -> ModelSettings:
    """Settings that give this plan on any node, so that every replica, and any replacement, is alike."""
    fixed = {"max_context": plan.context, "cache_bytes": plan.cache_bytes, "step_tokens": plan.step_tokens}
    for sense, tower in plan.towers.items():
        if isinstance(tower, NoTower) and tower.warning:
            fixed[sense] = False
    if isinstance(plan.draft, NoDraft) and plan.draft.warning:
        fixed["drafter"] = False
    return ModelSettings.model_validate(model.model_dump() | fixed)


def with_memory(model: ModelSettings) -> tuple[ModelSettings, int]:
    """What Ray should reserve for a replica, or 0. Weights count in full: it may be alone on its node."""
    companions = filter(None, (model.draft_model, model.mmproj, *model.adapters.values()))
    if not (all(map(_is_at_hand, companions)) and (shape := known_shape(model))):
        return model, 0
    plan = plan_within(*shape, UNLIMITED)
    # The cache's size stays open, so that each replica can let it grow into its own node.
    return pinned(model, plan).model_copy(update={"cache_bytes": model.cache_bytes}), plan.total_bytes


def plan_within(model: ModelSettings, checkpoint: Checkpoint, available: int) -> MemoryPlan:
    draft = (_shape_at_hand(name) or open_checkpoint(fetch(name))) if (name := model.draft_model) else None
    return plan_memory(
        checkpoint, model.engine_options, available, draft, open_adapters(model.adapters, checkpoint).values()
    )


def left_for_replicas(ram: int) -> int:
    return max(0, int(ram * RAY_KILLS_ABOVE) - RAY_BYTES - router_bytes(ram))


def _is_at_hand(name: str) -> bool:
    return name.lower() in PRESETS or name.startswith("random:") or Path(name).expanduser().exists()


def _shape_at_hand(name: str) -> Checkpoint | None:
    if name.lower() in PRESETS:
        return replace(open_checkpoint(f"random:{name}"), source=name)
    return open_checkpoint(fetch(name)) if _is_at_hand(name) else None
