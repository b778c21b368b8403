"""How the replicas on one machine share its cores and memory."""

from deployments.settings import ModelSettings, Settings
from gemma_engine.checkpoints import Checkpoint
from gemma_engine.cores import usable_cores
from gemma_engine.errors import ModelError
from gemma_engine.memory import MemoryPlan, available_memory, plan_memory

RAY_BYTES = 1 << 30  # Ray's own processes and the router


def share_cores(settings: Settings) -> Settings:
    """Give the replicas whose `threads` is unset equal shares of the cores that the others leave."""
    free = usable_cores() - sum(model.replicas * model.threads for model in settings.models if model.threads)
    sharers = sum(model.replicas for model in settings.models if not model.threads)
    models = [
        model if model.threads else model.model_copy(update={"threads": max(1, free // sharers)})
        for model in settings.models
    ]
    return settings.model_copy(update={"models": models})


def plan_replica(model: ModelSettings, checkpoint: Checkpoint) -> MemoryPlan:
    """Plan one of `model.replicas` equal replicas that must fit on this machine, with Ray yet to start."""
    share = max(0, available_memory() - RAY_BYTES) // model.replicas
    try:
        return plan_memory(checkpoint, model.engine_options, share)
    except ModelError as error:
        if model.replicas == 1:
            raise
        raise ModelError(f"{error} The memory is shared among {model.replicas} --replicas.") from None
