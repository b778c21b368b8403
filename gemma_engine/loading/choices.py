"""What a plan chose, in words, for start-up and for `gemma-serve plan`. Nothing is left out in silence."""

from gemma_engine.loading.draft import NoDraft
from gemma_engine.loading.memory_plan import MemoryPlan
from gemma_engine.loading.towers import NoTower
from gemma_engine.system.memory import GIB
from gemma_engine.types import Sense


def describe_choices(plan: MemoryPlan) -> dict[str, str]:
    """By topic."""
    lines: dict[str, str] = {sense: _tower(plan, sense) for sense in plan.towers}
    if isinstance(plan.draft, NoDraft):
        lines["drafter"] = plan.draft.warning or f"no: {plan.draft.reason}"
    else:
        lines["drafter"] = f"{plan.draft.source}, which takes {plan.draft_bytes / GIB:.2f} GiB more"
    if plan.widened:
        costs = (f"{type} takes {extra / GIB:.2f} GiB more" for type, extra in plan.widened.items())
        lines["widened"] = f"{', '.join(costs)} than in the file, and is slower to read by as much"
    return lines


def describe_prefixes(plan: MemoryPlan) -> str:
    """How much of earlier prompts a replica can keep."""
    tokens = f"up to {plan.layout.prefix_tokens:,} tokens"
    if not plan.layout.spare_bytes:
        return tokens
    return (
        f"{tokens}, for which the cache takes {plan.layout.spare_bytes / GIB:.2f} GiB more while that is free"
    )


def _tower(plan: MemoryPlan, sense: Sense) -> str:
    tower = plan.towers[sense]
    if isinstance(tower, NoTower):
        return tower.warning or f"no: {tower.reason}"
    source = f", from {tower.source}" if tower.files else ""
    size = plan.tower_bytes[sense] / GIB
    return f"yes, with {size:.2f} GiB of the weights{source} (--no-{sense} leaves them out)"
