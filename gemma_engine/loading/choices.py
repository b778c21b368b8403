"""What a plan chose, in words, for start-up and for `gemma-serve plan`. Nothing is left out in silence."""

from gemma_engine.loading.draft import NoDraft
from gemma_engine.loading.memory_plan import MemoryPlan
from gemma_engine.loading.vision import TextOnly
from gemma_engine.system.memory import GIB


def describe_choices(plan: MemoryPlan) -> dict[str, str]:
    """By topic."""
    lines = {"images": _images(plan)}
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


def _images(plan: MemoryPlan) -> str:
    if isinstance(plan.tower, TextOnly):
        return plan.tower.warning or f"no: {plan.tower.reason}"
    source = f", from {plan.tower.source}" if plan.tower.files else ""
    return f"yes, with {plan.tower_bytes / GIB:.2f} GiB of the weights{source} (--no-images leaves them out)"
