"""All that can be learnt of a model, or refused, before any weights are read."""

import logging
from dataclasses import dataclass
from functools import partial

from gemma_engine.errors import ModelError
from gemma_engine.lens.file import LensFile, open_lens
from gemma_engine.loading import Checkpoint, fetch_for, open_adapters, open_checkpoint
from gemma_engine.loading.draft import open_draft
from gemma_engine.loading.memory_plan import MemoryPlan, plan_memory
from gemma_engine.loading.towers import NoTower, Towers, usable_towers
from gemma_engine.readouts.codes import CodeHead, find_codes, read_trained_head
from gemma_engine.system.memory import Reservation
from gemma_engine.types import EngineOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenedModel:
    checkpoint: Checkpoint
    adapters: dict[str, Checkpoint]
    options: EngineOptions  # less what this model has no use for
    plan: MemoryPlan
    reservation: Reservation  # of the cache's memory, so that an engine that starts meanwhile leaves it
    towers: Towers
    codes: dict[str, int]
    decision_head: CodeHead | None  # if one was trained
    lens_file: LensFile | None


def open_for_serving(model: str, options: EngineOptions) -> OpenedModel:
    check = partial(plan_memory, options=options)  # which may refuse it before a long download
    checkpoint = open_checkpoint(fetch_for(model, options, check), check)
    options = _options_for(checkpoint, options)
    draft = open_draft(options.draft_model, checkpoint)
    adapters = open_adapters(options.adapters, checkpoint)
    plan = plan_memory(checkpoint, options, draft=draft, adapters=adapters.values())
    reservation = Reservation(plan.cache_bytes)
    config = checkpoint.config
    if plan.context < (options.max_context or config.context):
        logger.warning(
            "Memory allows a context of %d tokens, not the model's %d.", plan.context, config.context
        )
    towers = usable_towers(plan.towers, checkpoint)
    for tower in towers.values():
        if isinstance(tower, NoTower) and tower.warning:
            logger.warning(tower.warning)
    codes = find_codes(checkpoint.tokenizer)
    head_folder = options.decision_head or checkpoint.decision_head
    return OpenedModel(
        checkpoint=checkpoint,
        adapters=adapters,
        options=options.replace(step_tokens=plan.step_tokens),
        plan=plan,
        reservation=reservation,
        towers=towers,
        codes=codes,
        decision_head=read_trained_head(head_folder, config, codes) if head_folder else None,
        lens_file=open_lens(options.lens, checkpoint) if options.lens else None,
    )


def _options_for(checkpoint: Checkpoint, options: EngineOptions) -> EngineOptions:
    if checkpoint.embedder:
        for name in ("draft_model", "decision_head", "lens"):
            if getattr(options, name):
                raise ModelError(
                    f"An embedding model has no use for --{name.replace('_', '-')}. Leave it out."
                )
    if checkpoint.embedder or checkpoint.decision_head:
        return options.replace(introspection=False, lens=None)
    return options
