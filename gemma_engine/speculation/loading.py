"""From a drafter's checkpoint to something that guesses."""

import logging

import jax

from gemma_engine.errors import ModelError
from gemma_engine.execution.head import Head
from gemma_engine.execution.programs import move_to_device
from gemma_engine.execution.runner import ModelRunner
from gemma_engine.loading import Checkpoint, load_weights
from gemma_engine.loading.draft import (
    MOST_DRAFTED_SEQUENCES,
    NoDraft,
    draft_layout,
    draft_precision,
    without_drafter,
)
from gemma_engine.loading.packing.layout import plan_layout
from gemma_engine.loading.packing.loras import join_adapters, pack_adapter
from gemma_engine.loading.packing.placement import Placement
from gemma_engine.ops import Ops
from gemma_engine.sampling import Sampler
from gemma_engine.speculation.assistant import Assistant
from gemma_engine.speculation.draft_model import DraftModel
from gemma_engine.types import BASE_MODEL, EngineOptions

logger = logging.getLogger(__name__)

_TOKENS_PER_STEP = 2  # that the target gives, with drafts
_MOST_COST = 0.5


def load_drafter(
    draft: Checkpoint | NoDraft,
    target: Checkpoint,
    target_runner: ModelRunner,
    ops: Ops,
    sampler: Sampler,
    options: EngineOptions,
    placement: Placement,
) -> DraftModel | Assistant | None:
    if isinstance(draft, NoDraft):
        if draft.warning:
            logger.warning(draft.warning)
        return None
    try:
        weights = load_weights(draft, draft_precision(draft), placement)
    except ModelError as error:
        if options.draft_model:
            raise
        logger.warning(without_drafter(error).warning)
        return None
    arrays = jax.device_put(weights.arrays)
    head = Head(draft.architecture, arrays, ops, sampler, "screen" in arrays)
    cost = _cost_of_a_guess(draft, target, options)
    if draft.config.target_width:
        return Assistant(draft.architecture, arrays, ops, head, target_runner, cost)
    layout = draft_layout(draft.config, target.config, options)
    options = options.replace(max_batch=MOST_DRAFTED_SEQUENCES, introspection=False, lens=None)
    loras = move_to_device(join_adapters(draft.architecture, {BASE_MODEL: pack_adapter(draft)}))
    runner = ModelRunner(draft.architecture, arrays, ops, layout, options, loras)
    vocab_size = min(draft.config.vocab_size, target.config.vocab_size)
    return DraftModel(runner, head, layout, options, vocab_size, cost)


def _cost_of_a_guess(draft: Checkpoint, target: Checkpoint, options: EngineOptions) -> float:
    """Of making one, in tokens that the target would give meanwhile. A step takes as long as its reading."""
    own_bytes = plan_layout(draft, draft_precision(draft)).step_bytes(draft.architecture.head)
    target_bytes = plan_layout(target, options.precision).step_bytes(target.architecture.head)
    return min(_TOKENS_PER_STEP * own_bytes / target_bytes, _MOST_COST)
