"""Which model may draft for another, and what it takes."""

from typing import Literal, NamedTuple

from gemma_engine.cache.layout import CacheLayout, layout_for
from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.detect import explaining_faults
from gemma_engine.loading.hubs.sources import fetch_for
from gemma_engine.loading.opening import open_checkpoint
from gemma_engine.loading.packing.layout import plan_layout
from gemma_engine.types import EngineOptions, ModelConfig

MOST_DRAFTED_SEQUENCES = 4
MOST_DRAFTED_TOKENS = 32_768
_ALONE = EngineOptions(images=False, audio=False, drafter=False)  # a draft model uses none of its own


class NoDraft(NamedTuple):
    reason: str
    warning: str = ""  # for the operator, who may have expected one


def find_draft(target: Checkpoint, options: EngineOptions) -> Checkpoint | NoDraft:
    """The one that was published with the model. Nobody asked for it, so its faults are only warnings."""
    if not (options.drafter and options.speculation):
        return NoDraft("it is switched off")
    try:
        with explaining_faults(target.source):
            path = None if target.embedder else target.find_drafter()
        return open_draft(str(path) if path else None, target) or NoDraft("none came with the model")
    except ModelError as error:
        return without_drafter(error)


def without_drafter(error: ModelError) -> NoDraft:
    return NoDraft("it cannot be used", f"Serving without the drafter that came with the model. {error}")


def open_draft(name: str | None, target: Checkpoint) -> Checkpoint | None:
    if not name:
        return None
    draft = open_checkpoint(fetch_for(str(name), _ALONE))
    for each in (target, draft):
        if each.config.is_recurrent:
            raise ModelError(
                f"{each.source} has recurrent layers, which cannot take back a wrong guess. "
                "Leave out --draft-model."
            )
    if draft.config.target_width:
        _check_assistant(draft, target)
        return draft
    # Either may have a few tokens that the other lacks, or has given another use.
    shared = range(min(draft.config.vocab_size, target.config.vocab_size))
    differing = sum(
        draft.tokenizer.token_bytes(token) != target.tokenizer.token_bytes(token) for token in shared
    )
    if differing > len(shared) // 100:
        raise ModelError(
            f"{draft.source} cannot draft for {target.source}: their tokenizers differ in {differing:,} of "
            f"{len(shared):,} tokens. Choose a small model of the same family."
        )
    return draft


def _check_assistant(assistant: Checkpoint, target: Checkpoint) -> None:
    own = assistant.config
    other = target.config
    faults = {
        f"it reads a model of width {own.target_width}, not {other.width}": own.target_width != other.width,
        f"it has {own.vocab_size:,} tokens, not {other.vocab_size:,}": own.vocab_size != other.vocab_size,
        "it reads keys and values of another shape": not own.cache_groups.keys() <= other.cache_groups.keys(),
    }
    if fault := next((fault for fault, is_present in faults.items() if is_present), None):
        raise ModelError(
            f"{assistant.source} cannot draft for {target.source}: {fault}. "
            "Choose the assistant that was published with this size."
        )


def draft_precision(draft: Checkpoint) -> Literal["auto", "q8"]:
    """Its guesses are checked, so bf16 would only make them slower."""
    return "q8" if plan_layout(draft, "auto").precision == "bf16" else "auto"


def draft_layout(draft: ModelConfig, target: ModelConfig, options: EngineOptions) -> CacheLayout:
    """It drafts for no sequence that is longer than this context."""
    context = min(draft.context, options.max_context or target.context, MOST_DRAFTED_TOKENS)
    return layout_for(draft, context, options.step_size, MOST_DRAFTED_SEQUENCES)
