"""Which vision tower a model is served with, or why it has none."""

from pathlib import Path
from typing import NamedTuple

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.detect import explaining_faults
from gemma_engine.loading.formats.gguf_tower import open_mmproj
from gemma_engine.loading.formats.tower import NoTowerError, StoredTower
from gemma_engine.loading.hubs.sources import fetch
from gemma_engine.models import VISIONS
from gemma_engine.text.chat import SOFT_TOKENS
from gemma_engine.types import EngineOptions


class TextOnly(NamedTuple):
    reason: str  # for clients, so it names no path
    warning: str = ""  # for the operator, who may have expected images


def choose_tower(checkpoint: Checkpoint, options: EngineOptions) -> StoredTower | TextOnly:
    """A fault in a tower that nobody asked for must not keep a model from serving text."""
    if checkpoint.embedder and options.mmproj:
        raise ModelError("An embedding model has no use for --mmproj. Leave it out.")
    if checkpoint.embedder:
        return TextOnly("it embeds only text")
    if not options.images:
        return TextOnly("the operator has switched them off")
    if options.mmproj:
        with explaining_faults(path := fetch(options.mmproj)):
            return open_mmproj(Path(path), checkpoint.config)
    try:
        with explaining_faults(checkpoint.source):
            return checkpoint.open_tower()
    except NoTowerError as error:
        return TextOnly(str(error))
    except ModelError as error:
        return TextOnly("its vision tower cannot be read", f"Serving text only. {error}")


def usable_tower(tower: StoredTower | TextOnly, checkpoint: Checkpoint) -> StoredTower | TextOnly:
    """The tokenizer must have the tower's markers as special tokens, or else any user could type them."""
    if isinstance(tower, TextOnly):
        return tower
    vision = VISIONS[tower.config.kind]
    tokenizer = checkpoint.tokenizer
    around = vision.layout(tower.config, (1, 1), "low").text.replace(SOFT_TOKENS, "").strip()
    if tokenizer.special_tokens.issuperset(tokenizer.encode(around + vision.marker)):
        return tower
    return TextOnly(
        "its tokenizer cannot mark them",
        f"Serving text only. The tokenizer of {checkpoint.source} lacks the markers that its tower needs.",
    )
