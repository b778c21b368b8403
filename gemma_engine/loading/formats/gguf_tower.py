"""Vision towers in GGUF: an mmproj file beside the model, or, from Ollama, tensors in the model's own."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import stamps
from gemma_engine.loading.formats.gguf_file import gguf_models, read_gguf
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.loading.formats.tower import NoTowerError, StoredTower, select_tower
from gemma_engine.models import FAMILIES, VISIONS
from gemma_engine.models.common import UnsupportedError
from gemma_engine.types import ModelConfig

TOWER_PREFIXES = ("v.", "mm.")

_OF_SOUND = "mm.a."
_TYPES = ("bf16", "f16", "f32", "q8_0")  # the best first
# What differs between the names of one model's files.
_FILE_WORDS = re.compile(
    r"(?<![a-z0-9])(mmproj|model|gguf|ud|i1|b?fp?(16|32)|i?q\d(_[a-z0-9]{1,3})*|\d{5}-of-\d{5})(?![a-z0-9])"
    r"|[-_. ]"
)


def choose_mmproj(names: Collection[str], model: str) -> str | None:
    """Of a folder's or a repository's files. Another fine-tune's tower would fit too, so names must agree."""

    def stem(name: str) -> str:
        return _FILE_WORDS.sub("", PurePosixPath(name).name.lower())

    def rank(name: str) -> tuple[bool, int, str]:
        found = (index for index, type in enumerate(_TYPES) if type in name.lower())
        return not stem(name), next(found, len(_TYPES)), name

    is_alone = {stem(name) for name in gguf_models(list(names))} == {stem(model)}
    towers = [name for name in names if "mmproj" in name.lower() and name.lower().endswith(".gguf")]
    fitting = (
        name for name in towers if stem(name) == stem(model) or (is_alone and stem(name) in stem(model))
    )
    return min(fitting, key=rank, default=None)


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
    if name := choose_mmproj([child.name for child in path.parent.iterdir()], path.name):
        return open_mmproj(path.with_name(name), decoder)
    raise NoTowerError("no mmproj file of its name is beside it. If it has one, --mmproj names it")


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
