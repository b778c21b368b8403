"""Models in Orbax folders: flat, as Kaggle has it, or nested, as Google's library saves a fine-tune."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint, stamps
from gemma_engine.loading.formats.orbax_store import Leaf, open_leaves
from gemma_engine.loading.formats.selection import select_tensors
from gemma_engine.loading.formats.tensors import FLOAT_TYPES, RowReader, Tensor
from gemma_engine.loading.formats.tower import NoTowerError, StoredTower, no_tower, select_tower
from gemma_engine.models import FAMILIES, PRESETS
from gemma_engine.text import Tokenizer
from gemma_engine.text.loading import tokenizer_files
from gemma_engine.types import ModelConfig, Sense, TowerConfig

# By kind and rank: the stored axes that make a matrix's rows, and those that make its columns.
_AXES = {
    ("q_einsum", 3): ((0, 2), (1,)),  # heads, width, head size
    ("k_einsum", 3): ((0, 2), (1,)),
    ("kv_einsum", 3): ((0, 2), (1,)),
    ("attn_vec_einsum", 3): ((2,), (0, 1)),  # heads, head size, width
    ("gating_einsum", 3): ((0, 1), (2,)),  # experts, their width, width
    ("linear", 3): ((0, 2), (1,)),
    ("per_layer_embeddings", 3): ((0, 1), (2,)),  # tokens, layers, size
    ("per_layer_model_projection", 3): ((1, 2), (0,)),  # width, layers, size
    **{
        (kind, 2): ((1,), (0,))
        for kind in ("linear", "router_logits", "per_layer_input_gate", "per_layer_projection")
    },
}
_OTHER_SENSES = re.compile(r"(?i)vision|siglip|audio|encoder|/mm_")
_TOWER_WRAPPERS = re.compile(r"^((SigLiPFromPatches_0|vision_encoder|siglip_encoder)/)+")
_LEAVES = ("w", "scale", "input_embedding")
_TYPES = {dtype: name for name, dtype in FLOAT_TYPES.items()}


def open_orbax(folder: Path) -> Checkpoint:
    files = stamps(sorted(path for path in folder.rglob("*") if path.is_file()))
    arrays = _parameters(folder)
    stored = {tensor.name: tensor for tensor in _text_tensors(folder, arrays)}
    config, tower = _config(folder, stored)
    family = FAMILIES[config.family]
    return Checkpoint(
        source=str(folder),
        config=config,
        defaults=family.defaults,
        stop_tokens=family.stop_tokens,
        load_tokenizer=lambda: _tokenizer(folder, config),
        tensors=select_tensors(folder, config, stored, "orbax"),
        gain_offset=family.gain_offset,
        files=files,
        open_tower=partial(_open_tower, folder, arrays, tower, files),
    )


def _parameters(folder: Path) -> dict[str, Leaf]:
    """Leaves out whatever a training run keeps beside its `params`."""
    arrays = open_leaves(folder)
    has_params = any(path.startswith("params/") for path in arrays)
    return {
        path.removeprefix("params/").removeprefix("transformer/"): array
        for path, array in arrays.items()
        if path.startswith("params/") or not has_params
    }


def _open_tower(
    folder: Path, arrays: dict[str, Leaf], config: TowerConfig | None, files: dict[Path, str], sense: Sense
) -> StoredTower:
    if sense == "audio":
        raise NoTowerError("no audio tower is read from Orbax. If it has one, use safetensors or GGUF")
    stored = {
        _TOWER_WRAPPERS.sub("", name).removesuffix("/w"): _tensor(folder, name, "", array)
        for name, array in arrays.items()
        if _OTHER_SENSES.search(name) and "audio" not in name
    }
    return select_tower(folder, config, stored, "orbax", files) if config and stored else no_tower(sense)


def _text_tensors(folder: Path, arrays: dict[str, Leaf]) -> Iterator[Tensor]:
    for name, array in arrays.items():
        parent, _, leaf = name.rpartition("/")
        name = parent if leaf in _LEAVES else name
        if _OTHER_SENSES.search(name):
            continue
        kind = name.rpartition("/")[2]
        if kind in ("kv_einsum", "gating_einsum"):  # two matrices, of which experts have a pair each
            axis = 0 if kind == "kv_einsum" else len(array.shape) - 3
            yield from (_tensor(folder, f"{name}[{i}]", kind, _half(array, axis, i)) for i in (0, 1))
        else:
            yield _tensor(folder, name, kind, array)


def _half(pair: Leaf, axis: int, half: int) -> Leaf:
    if pair.shape[axis] != 2:
        raise ValueError(f"a pair of matrices has the shape {pair.shape}")
    shape = pair.shape[:axis] + pair.shape[axis + 1 :]
    return Leaf(shape, pair.dtype, lambda: np.moveaxis(pair.restore(), axis, 0)[half])


def _tensor(folder: Path, name: str, kind: str, array: Leaf) -> Tensor:
    if array.dtype.name not in _TYPES:
        raise ModelError(f"{folder}: {name} is stored as {array.dtype.name}. Use an unquantised checkpoint.")
    groups = _AXES.get((kind, len(array.shape))) or tuple((axis,) for axis in range(len(array.shape)))
    shape = tuple(math.prod(array.shape[axis] for axis in group) for group in groups)

    def load() -> RowReader:
        whole = array.restore()  # a tensor is often one compressed chunk, so parts cost as much
        matrix = whole.transpose([axis for group in groups for axis in group]).reshape(
            -1, math.prod(shape[-1:])
        )
        return lambda rows: np.ascontiguousarray(matrix[rows]).view(np.uint8)

    return Tensor(name, shape, _TYPES[array.dtype.name], load)


def _config(folder: Path, stored: dict[str, Tensor]) -> tuple[ModelConfig, TowerConfig | None]:
    """There is no config, and shapes do not tell the window or RoPE: only the presets are known."""
    if "embedder" in stored:
        rows, width = stored["embedder"].shape
        layers = len({name.partition("/")[0] for name in stored if name.startswith("layer_")})
        for config, tower in ((preset.config, preset.tower) for preset in PRESETS.values()):
            family = FAMILIES[config.family]  # two may have a size of the same depth and width
            query_norm = str(family.tensor_names["query_norm"].orbax).format(0)
            if (len(config.layers), config.width) == (layers, width) and query_norm in stored:
                return replace(config, vocab_size=family.vocab_size(rows)), tower
    known = "; ".join(f"{each.title} {', '.join(each.presets)}" for each in FAMILIES.values() if each.presets)
    raise ModelError(
        f"{folder} is an Orbax checkpoint, but not of {known}. "
        "Give other models as a Hugging Face folder or a GGUF file."
    )


def _tokenizer(folder: Path, config: ModelConfig) -> Tokenizer:
    family = FAMILIES[config.family]
    for place in (folder, folder.parent):
        if any(file.is_file() for file in tokenizer_files(place)):
            return family.tokenizer_from_folder(place, config)
    raise ModelError(
        f"{folder} has no tokenizer. Put {family.title}'s tokenizer.model in that folder or beside it."
    )
