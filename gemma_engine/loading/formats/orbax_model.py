"""Models in Orbax folders: flat, as Kaggle has it, or nested, as Google's library saves a fine-tune."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from tensorstore import TensorStore

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint, select_tensors, stamps
from gemma_engine.loading.formats.orbax_store import open_arrays
from gemma_engine.loading.formats.tensors import FLOAT_TYPES, RowReader, Tensor
from gemma_engine.models import FAMILIES, PRESETS
from gemma_engine.models.common import Family
from gemma_engine.text import Tokenizer
from gemma_engine.types import ModelConfig

_AXES = {  # the stored axes that make a matrix's rows, and those that make its columns
    "q_einsum": ((0, 2), (1,)),  # heads, width, head size
    "kv_einsum": ((0, 2), (1,)),
    "attn_vec_einsum": ((2,), (0, 1)),  # heads, head size, width
    "linear": ((1,), (0,)),
}
_PAIRS = ("kv_einsum", "gating_einsum")  # two matrices along the first axis
_LEAVES = ("w", "scale", "input_embedding")
_TYPES = {dtype: name for name, dtype in FLOAT_TYPES.items()}


def open_orbax(folder: Path) -> Checkpoint:
    files = stamps(sorted(path for path in folder.rglob("*") if path.is_file()))
    stored = {tensor.name: tensor for tensor in _text_tensors(folder)}
    config = _config(folder, stored)
    family = FAMILIES[config.family]
    return Checkpoint(
        source=str(folder),
        config=config,
        sampling=family.sampling,
        stop_tokens=family.stop_tokens,
        load_tokenizer=lambda: _tokenizer(folder, family),
        tensors=select_tensors(folder, config, stored, "orbax"),
        gain_offset=family.gain_offset,
        files=files,
    )


def _text_tensors(folder: Path) -> Iterator[Tensor]:
    """Leaves out the vision encoder and the optimizer's state."""
    for path, array in open_arrays(folder).items():
        name = path.removeprefix("params/").removeprefix("transformer/")
        parent, _, leaf = name.rpartition("/")
        name = parent if leaf in _LEAVES else name
        if not (name in ("embedder", "final_norm") or name.startswith("layer_")):
            continue
        kind = name.rpartition("/")[2]
        if kind in _PAIRS:
            yield from (_tensor(folder, f"{name}[{half}]", kind, array[half]) for half in (0, 1))
        else:
            yield _tensor(folder, name, kind, array)


def _tensor(folder: Path, name: str, kind: str, array: TensorStore) -> Tensor:
    if array.dtype.numpy_dtype not in _TYPES:
        raise ModelError(f"{folder}: {name} is stored as {array.dtype.name}. Use an unquantised checkpoint.")
    groups = _AXES.get(kind) or tuple((axis,) for axis in range(array.ndim))
    shape = tuple(math.prod(array.shape[axis] for axis in group) for group in groups)

    def load() -> RowReader:
        try:
            whole = array.read().result()  # a tensor is often one compressed chunk, so parts cost as much
        except ValueError as error:
            raise ModelError(f"{folder}: {name} is damaged. Download or copy the model again.") from error
        matrix = whole.transpose([axis for group in groups for axis in group]).reshape(-1, shape[-1])
        return lambda rows: np.ascontiguousarray(matrix[rows]).view(np.uint8)

    return Tensor(name, shape, _TYPES[array.dtype.numpy_dtype], load)


def _config(folder: Path, stored: dict[str, Tensor]) -> ModelConfig:
    """There is no config, and shapes do not tell the window or RoPE: only the presets are known."""
    if "embedder" in stored:
        rows, width = stored["embedder"].shape
        layers = len({name.partition("/")[0] for name in stored if name.startswith("layer_")})
        for config in (preset.config for preset in PRESETS.values()):
            if (len(config.layers), config.width) == (layers, width):
                return replace(config, vocab_size=FAMILIES[config.family].vocab_size(rows))
    known = "; ".join(f"{each.title} {', '.join(each.presets)}" for each in FAMILIES.values() if each.presets)
    raise ModelError(
        f"{folder} is an Orbax checkpoint, but not of {known}. "
        "Give other models as a Hugging Face folder or a GGUF file."
    )


def _tokenizer(folder: Path, family: Family) -> Tokenizer:
    for place in (folder, folder.parent):
        if (place / "tokenizer.model").exists():
            return family.tokenizer_from_folder(place)
    raise ModelError(
        f"{folder} has no tokenizer. Put {family.title}'s tokenizer.model in that folder or beside it."
    )
