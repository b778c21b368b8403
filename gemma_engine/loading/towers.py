"""Which vision and audio towers a model is served with, or why it lacks one."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.detect import explaining_faults
from gemma_engine.loading.formats.gguf_tower import open_mmproj
from gemma_engine.loading.formats.tower import TOWER_NAMES, NoTowerError, StoredTower
from gemma_engine.loading.hubs.sources import fetch
from gemma_engine.models import HEARINGS, VISIONS
from gemma_engine.text.chat import SOFT_TOKENS
from gemma_engine.types import SENSES, AudioConfig, EngineOptions, Sense, TowerConfig


class NoTower(NamedTuple):
    reason: str  # for clients, so it names no path
    warning: str = ""  # for the operator, who may have expected one


Towers = Mapping[Sense, StoredTower | NoTower]


def choose_towers(checkpoint: Checkpoint, options: EngineOptions) -> Towers:
    if checkpoint.embedder and options.mmproj:
        raise ModelError("An embedding model has no use for --mmproj. Leave it out.")
    if checkpoint.embedder:
        return dict.fromkeys(SENSES, NoTower("it reads only text"))
    mmproj = Path(fetch(options.mmproj)) if options.mmproj else None
    switched_off = NoTower("the operator has switched it off")
    return {
        sense: _open(checkpoint, mmproj, sense) if getattr(options, sense) else switched_off
        for sense in SENSES
    }


def usable_towers(towers: Towers, checkpoint: Checkpoint) -> Towers:
    """The tokenizer must have a tower's markers as special tokens, or else any user could type them."""
    tokenizer = checkpoint.tokenizer
    usable = dict(towers)
    for sense, tower in towers.items():
        markers = tokenizer.encode(_markers(tower)) if isinstance(tower, StoredTower) else ()
        if tokenizer.special_tokens.issuperset(markers):
            continue
        cause = f"The tokenizer of {checkpoint.source} lacks the markers that its {TOWER_NAMES[sense]} needs."
        usable[sense] = left_out(sense, "its tokenizer has no markers for that", cause)
    return usable


def left_out(sense: Sense, reason: str, cause: object) -> NoTower:
    return NoTower(reason, f"Serving without {sense}. {cause}")


def vision_config(towers: Towers) -> TowerConfig | None:
    tower = towers["images"]
    return tower.config if isinstance(tower, StoredTower) and isinstance(tower.config, TowerConfig) else None


def audio_config(towers: Towers) -> AudioConfig | None:
    tower = towers["audio"]
    return tower.config if isinstance(tower, StoredTower) and isinstance(tower.config, AudioConfig) else None


def _open(checkpoint: Checkpoint, mmproj: Path | None, sense: Sense) -> StoredTower | NoTower:
    """A fault in a tower that nobody asked for must not keep a model from serving text."""
    try:
        with explaining_faults(mmproj or checkpoint.source):
            return open_mmproj(mmproj, checkpoint.config, sense) if mmproj else checkpoint.open_tower(sense)
    except NoTowerError as error:
        return NoTower(str(error))
    except ModelError as error:
        if mmproj and sense == "images":
            raise
        return left_out(sense, f"its {TOWER_NAMES[sense]} cannot be read", error)


def _markers(tower: StoredTower) -> str:
    config = tower.config
    if isinstance(config, AudioConfig):
        text, marker = HEARINGS[config.kind].clip_text, HEARINGS[config.kind].marker
    else:
        text, marker = VISIONS[config.kind].layout(config, (1, 1), "low").text, VISIONS[config.kind].marker
    return text.replace(SOFT_TOKENS, "").strip() + marker
