"""Gemma 3 in Orbax folders: flat, as Kaggle has it, or nested, as Google's library saves a fine-tune."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from tensorstore import TensorStore

from gemma_engine import variants
from gemma_engine.checkpoints.checkpoint import Checkpoint, select_tensors, stamps
from gemma_engine.checkpoints.orbax_store import open_arrays
from gemma_engine.checkpoints.tensors import FLOAT_TYPES, RowReader, Tensor
from gemma_engine.errors import ModelError
from gemma_engine.spec import ModelConfig
from gemma_engine.text import Tokenizer, tokenizer_from_folder

_NAMES = {
    "embedding": "embedder",
    "final_norm": "final_norm",
    "query": "layer_{}/attn/q_einsum",
    "key": "layer_{}/attn/kv_einsum[0]",
    "value": "layer_{}/attn/kv_einsum[1]",
    "attention_out": "layer_{}/attn/attn_vec_einsum",
    "gate": "layer_{}/mlp/gating_einsum[0]",
    "up": "layer_{}/mlp/gating_einsum[1]",
    "down": "layer_{}/mlp/linear",
    "attention_norm": "layer_{}/pre_attention_norm",
    "post_attention_norm": "layer_{}/post_attention_norm",
    "ffn_norm": "layer_{}/pre_ffw_norm",
    "post_ffn_norm": "layer_{}/post_ffw_norm",
    "query_norm": "layer_{}/attn/_query_norm",
    "key_norm": "layer_{}/attn/_key_norm",
}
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
    return Checkpoint(
        source=str(folder),
        config=config,
        sampling=variants.GEMMA_SAMPLING,
        stop_tokens=variants.GEMMA_STOP_TOKENS,
        load_tokenizer=lambda: _tokenizer(folder),
        tensors=select_tensors(folder, config, stored, _NAMES),
        gain_offset=1.0,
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
    """There is no config, and shapes do not tell the window or RoPE: only the published sizes are known."""
    if "embedder" in stored:
        rows, width = stored["embedder"].shape
        layers = len({name.partition("/")[0] for name in stored if name.startswith("layer_")})
        for config in variants.GEMMA_SIZES.values():
            if (config.layers, config.width) == (layers, width):
                return replace(config, vocab_size=variants.gemma_vocab(rows))
    raise ModelError(
        f"{folder} is an Orbax checkpoint, but not of Gemma 3 {', '.join(variants.GEMMA_SIZES)}. "
        "Give other models as a Hugging Face folder or a GGUF file."
    )


def _tokenizer(folder: Path) -> Tokenizer:
    for place in (folder, folder.parent):
        if (place / "tokenizer.model").exists():
            return tokenizer_from_folder(place, "gemma3")
    raise ModelError(f"{folder} has no tokenizer. Put Gemma 3's tokenizer.model in that folder or beside it.")
