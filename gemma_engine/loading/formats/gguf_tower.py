"""Towers in GGUF: an mmproj file beside the model, or, from Ollama, tensors in the model's own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import stamps
from gemma_engine.loading.formats.gguf_file import read_gguf
from gemma_engine.loading.formats.gguf_names import choose_tower, list_folder, published_folder, towers
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.loading.formats.tower import TOWER_NAMES, NoTowerError, StoredTower, no_tower, select_tower
from gemma_engine.models import FAMILIES, HEARINGS, VISIONS
from gemma_engine.models.common import UnsupportedError
from gemma_engine.types import ModelConfig, Sense

TOWER_PREFIXES = ("v.", "mm.", "a.")

_OF_AUDIO = ("a.", "mm.a.")


def find_gguf_tower(
    path: Path, settings: Mapping[str, Any], stored: Mapping[str, Tensor], decoder: ModelConfig, sense: Sense
) -> StoredTower:
    """For the model in that file, which has these settings and tensors."""
    family = FAMILIES[decoder.family]
    kinds = family.hearings if sense == "audio" else family.visions
    if sense == "audio" and not kinds:
        no_tower(sense)
    if kinds and _tensors_of(stored, sense):
        if sense == "audio":
            raise NoTowerError("no audio tower is read from a file that Ollama wrote. --mmproj names another")
        return _tower(path, kinds[0].name, _under("vision.", settings), stored, decoder, sense)
    names = list_folder(folder := published_folder(path))
    if name := choose_tower(names, path.name):
        return open_mmproj(folder / name, decoder, sense)
    if kinds and (others := towers(names)):
        raise ModelError(
            f"No name in {folder} tells whether a tower there is this model's. "
            f"If one is, name it with --mmproj: {', '.join(others)}"
        )
    if kinds:
        raise NoTowerError("no mmproj file is beside it. If it has one, --mmproj names it")
    no_tower(sense)


def open_mmproj(path: Path, decoder: ModelConfig, sense: Sense) -> StoredTower:
    metadata, stored = read_gguf([path])
    if metadata.get("general.architecture") != "clip":
        raise ModelError(f"{path} is not an mmproj file. Those have the word in their names.")
    if sense == "audio" and not metadata.get("clip.has_audio_encoder"):
        no_tower(sense)
    settings = _under("clip.audio." if sense == "audio" else "clip.vision.", metadata)
    kind = settings.get("projector_type") or metadata["clip.projector_type"]
    return _tower(path, kind, settings, stored, decoder, sense)


def _under(prefix: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}


def _tensors_of(stored: Mapping[str, Tensor], sense: Sense) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in stored.items()
        if name.startswith(TOWER_PREFIXES) and name.startswith(_OF_AUDIO) == (sense == "audio")
    }


def _tower(
    path: Path,
    kind: str,
    settings: Mapping[str, Any],
    stored: Mapping[str, Tensor],
    decoder: ModelConfig,
    sense: Sense,
) -> StoredTower:
    if not (known := (HEARINGS if sense == "audio" else VISIONS).get(kind)):
        raise UnsupportedError(f"the {TOWER_NAMES[sense]} {kind!r}")
    own = _tensors_of(stored, sense)
    config = known.config_from_gguf(settings, {name: each.shape for name, each in own.items()}, decoder)
    return select_tower(path, config, own, "gguf", stamps([path]))
