"""The safetensors files of a Hugging Face folder, and the tensors in them."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import stamps
from gemma_engine.loading.formats.compressed_tensors import with_whole_matrices
from gemma_engine.loading.formats.hf_config import read_json
from gemma_engine.loading.formats.tensors import (
    FLOAT_TYPES,
    Tensor,
    file_tensor,
    require_bytes,
    wrong_contents,
)
from gemma_engine.types import Sense

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"

_WRAPPERS = {"model", "language_model", "text_model", "base_model", "bert", "roberta"}
_OF_VISION = ("vision_tower", "vision_model", "vision_embedder")
_OF_PROJECTORS = ("embed_vision", "multimodal_embedder", "multi_modal_projector", "connector")
_TOWER_WRAPPERS: dict[str, Sense] = {
    "audio_tower": "audio",
    "embed_audio": "audio",
    **dict.fromkeys((*_OF_VISION, *_OF_PROJECTORS), "images"),
}
_SKIPPED = {
    "position_ids",
    "visual",
    "mtp",  # layers that guess further ahead
    "rotary_emb",
    "masked_embedding",  # a drafter's shortcut through its head, for which we have the screen
}
_OF_INTEGERS = (".weight_packed", ".weight_shape")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_weights(folder: Path, sense: Sense | None = None) -> tuple[dict[str, Tensor], dict[Path, str]]:
    """Its tensors, and the `stamps` that their files had before they were read."""
    paths = [folder / name for name in weight_files(folder)]
    files = stamps(paths)
    return read_safetensors(paths, sense), files


def read_safetensors(paths: list[Path], sense: Sense | None = None) -> dict[str, Tensor]:
    """The decoder's tensors or else those of that sense's tower, named without their wrappers."""
    stored: dict[str, Tensor] = {}
    for name, tensor in chain.from_iterable(_read_file(path, sense) for path in paths):
        if (other := stored.setdefault(name, tensor)) is not tensor:
            raise ModelError(
                f"{paths[0].parent} holds both {other.name} and {tensor.name}. Save the model again."
            )
    return with_whole_matrices(stored)


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS | _TOWER_WRAPPERS.keys())


def weight_files(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    if not (folder / SHARD_INDEX).exists():
        raise ModelError(
            f"{folder} has neither {SINGLE_FILE} nor {SHARD_INDEX}. "
            "Download the weights, or save them as safetensors if they are in another form."
        )
    shards = sorted(set(read_json(folder / SHARD_INDEX)["weight_map"].values()))
    if any(Path(shard).name != shard for shard in shards):
        raise ModelError(f"{folder / SHARD_INDEX} names files outside its folder. Save the model again.")
    return shards


def _read_file(path: Path, sense: Sense | None) -> Iterator[tuple[str, Tensor]]:
    """The safetensors package would map the whole file, and count every page read against our memory."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES or not file.peek().startswith(b"{"):
            raise wrong_contents(path, "a safetensors file")
        require_bytes(path, 8 + header_bytes)
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        parts = name.split(".")
        if _SKIPPED.intersection(parts) or next(filter(None, map(_TOWER_WRAPPERS.get, parts)), None) != sense:
            continue
        if entry["dtype"] not in (("I32", "I64") if name.endswith(_OF_INTEGERS) else FLOAT_TYPES):
            raise ModelError(
                f"{path}: {name} is stored as {entry['dtype']}. Use BF16, F16 or F32, or a GGUF file."
            )
        offset = 8 + header_bytes + entry["data_offsets"][0]
        yield _without_wrappers(name), file_tensor(name, tuple(entry["shape"]), entry["dtype"], path, offset)
