"""Vision towers in GGUF: an mmproj file beside the model, or, from Ollama, tensors in the model's own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import stamps
from gemma_engine.loading.formats.gguf_file import read_gguf
from gemma_engine.loading.formats.gguf_names import choose_tower, list_folder, published_folder, towers
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.loading.formats.tower import NoTowerError, StoredTower, no_tower, select_tower
from gemma_engine.models import FAMILIES, VISIONS
from gemma_engine.models.common import UnsupportedError
from gemma_engine.types import ModelConfig

TOWER_PREFIXES = ("v.", "mm.")

_OF_SOUND = "mm.a."


def find_gguf_tower(
    path: Path, settings: Mapping[str, Any], stored: Mapping[str, Tensor], decoder: ModelConfig
) -> StoredTower:
    """For the model in that file, which has these settings and tensors."""
    visions = FAMILIES[decoder.family].visions
    if visions and any(name.startswith(TOWER_PREFIXES) for name in stored):
        own = {
            key.removeprefix("vision."): value for key, value in settings.items() if key.startswith("vision.")
        }
        return _tower(path, visions[0].name, own, stored, decoder)
    names = list_folder(folder := published_folder(path))
    if name := choose_tower(names, path.name):
        return open_mmproj(folder / name, decoder)
    if visions and (others := towers(names)):
        raise ModelError(
            f"No name in {folder} tells whether a tower there is this model's. "
            f"If one is, name it with --mmproj: {', '.join(others)}"
        )
    if visions:
        raise NoTowerError("no mmproj file is beside it. If it has one, --mmproj names it")
    return no_tower()


def open_mmproj(path: Path, decoder: ModelConfig) -> StoredTower:
    metadata, stored = read_gguf([path])
    if metadata.get("general.architecture") != "clip":
        raise ModelError(f"{path} is not an mmproj file. Those have the word in their names.")
    kind = metadata.get("clip.vision.projector_type") or metadata["clip.projector_type"]
    settings = {key.removeprefix("clip.vision."): value for key, value in metadata.items()}
    return _tower(path, kind, settings, stored, decoder)


def _tower(
    path: Path, kind: str, settings: Mapping[str, Any], stored: Mapping[str, Tensor], decoder: ModelConfig
) -> StoredTower:
    if kind not in VISIONS:
        raise UnsupportedError(f"the vision tower {kind!r}")
    own = {
        name: tensor
        for name, tensor in stored.items()
        if name.startswith(TOWER_PREFIXES) and not name.startswith(_OF_SOUND)
    }
    config = VISIONS[kind].config_from_gguf(
        settings, {name: each.shape for name, each in own.items()}, decoder
    )
    return select_tower(path, config, own, "gguf", stamps([path]))
