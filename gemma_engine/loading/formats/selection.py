"""Finding a model's tensors among those stored, by its family's names for them in that format."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal

from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.layers.architecture import LAYER_TABLE, TABLES
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.lora import Lora
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.models import FAMILIES, architecture_of
from gemma_engine.models.common import UnsupportedError
from gemma_engine.types import LayerSpec, ModelConfig

Format = Literal["hf", "gguf", "orbax"]

_PIECE = re.compile(r"(.*)\[(\d+)( of each head)?\]")


def select_tensors(
    source: Path, config: ModelConfig, stored: Mapping[str, Tensor], format: Format
) -> dict[str, dict[int, Tensor]]:
    """By role and then layer.

    A tensor left over is a part that the family lacks: running without it would give wrong answers.
    """
    _check_config(config)
    spellings, unused = partial(_spellings, config, format), set(stored)
    selected: dict[str, dict[int, Tensor]] = {}
    for weight, layers in architecture_of(config).stacks.values():
        for (role, shape), layer in product(weight.parts.items(), layers):
            name, tensor = _find(source, stored, spellings(role, layer), shape, config.layers[layer].head_dim)
            shape = (math.prod(shape[:-1]), shape[-1]) if shape[2:] else shape
            if role == LAYER_TABLE and tensor.shape[1:] == (len(config.layers) * shape[1],):
                tensor = tensor.narrowed(shape[1])
            has_spare_rows = role in TABLES and tensor.shape[1:] == shape[1:]
            if tensor.shape != shape and not (has_spare_rows and tensor.shape > shape):
                raise ModelError(
                    f"{source}: {name} has the shape {stored[name].shape}, but the settings ask for {shape}. "
                    "Use settings and weights from the same model."
                )
            selected.setdefault(role, {})[layer] = tensor
            unused.discard(name)
    if unused := unused - _never_read(config, format):
        raise UnsupportedError(f"the tensor {min(unused)}")
    return {role: dict(sorted(by_layer.items())) for role, by_layer in selected.items()}


def select_loras(
    source: Path, base: Checkpoint, stored: Mapping[str, Lora], format: Format
) -> dict[tuple[str, int], Lora]:
    """By role and layer, from those that are stored by the name of the matrix that they update."""
    config, architecture = base.config, base.architecture
    selected, unused = {}, set(stored)
    for array, (weight, layers) in architecture.stacks.items():
        if array in architecture.outer_weights or not weight.is_matrix or weight.share_read < 1:
            continue
        for (role, shape), layer in product(weight.parts.items(), layers):
            for spelling in _spellings(config, format, role, layer):
                piece = _PIECE.fullmatch(spelling)
                if lora := stored.get(name := piece[1] if piece else spelling):
                    _check_head_order(source, config.layers[layer], role, format)
                    if piece and piece[3]:
                        up = _of_each_head(lora.up, int(piece[2]), shape[0], config.layers[layer].head_dim)
                        lora = replace(lora, up=up)
                    elif piece and lora.up.shape[0] == len(config.layers) * shape[0]:
                        lora = replace(lora, up=lora.up.piece(int(piece[2]), shape[0]))
                    lora.check_fit(shape, base.source)
                    selected[role, layer] = lora
                    unused.discard(name)
    if unused := unused - _never_read(config, format):
        raise ModelError(
            f"{source} updates {min(unused)}, which is not among the matrices of {base.source} that take an "
            "adapter. Check that it was trained on this model, or merge the two."
        )
    return selected


def _check_head_order(source: Path, spec: LayerSpec, role: str, format: Format) -> None:
    heads = spec.recurrence
    is_grouped = heads and heads.value_heads > heads.key_heads and role.startswith("delta")
    if heads and is_grouped and heads.is_tiled != (format == "gguf"):
        raise ModelError(
            f"{source} and its base order their heads differently. Use both as GGUF, or neither."
        )


def _of_each_head(tensor: Tensor, index: int, rows: int, head_dim: int) -> Tensor:
    """Of a matrix that has two pieces of so many rows in all."""
    if tensor.shape[0] != 2 * rows:
        raise ValueError(f"{tensor.name} has {tensor.shape[0]} rows, not {2 * rows}")
    return (
        replace(tensor, shape=(rows // head_dim, 2 * head_dim, *tensor.shape[1:]))
        .piece(index, head_dim)
        .flattened()
    )


def _spellings(config: ModelConfig, format: Format, role: str, layer: int) -> list[str]:
    names = FAMILIES[config.family].tensor_names[role]
    return [each.format(layer) for each in getattr(names, format).split("|")]


def _never_read(config: ModelConfig, format: Format) -> set[str]:
    """What files keep for layers that use another's keys and values."""
    sharing = [layer for layer, spec in enumerate(config.layers) if spec.kv == "shared"]
    unread = product(("key", "value", "key_norm"), sharing)
    return {name for role, layer in unread for name in _spellings(config, format, role, layer)}


def _find(
    source: Path, stored: Mapping[str, Tensor], spellings: list[str], shape: tuple[int, ...], head_dim: int
) -> tuple[str, Tensor]:
    """The first that is stored, and the tensor or the piece of it that this spelling means."""
    for spelling in spellings:
        if spelling in stored:
            return spelling, stored[spelling].flattened()
        if (piece := _PIECE.fullmatch(spelling)) and (tensor := stored.get(piece[1])):
            if piece[3]:
                return piece[1], _of_each_head(tensor, int(piece[2]), shape[0], head_dim)
            index, rows = int(piece[2]), shape[0] // math.prod(tensor.shape[:-2])
            fits = tensor.shape[-2] % rows == 0 and (index + 1) * rows <= tensor.shape[-2]
            return piece[1], tensor.piece(index, rows).flattened() if fits else tensor
    wanted = " or ".join(_PIECE.sub(r"\1", spelling) for spelling in spellings)
    raise ModelError(f"{source} lacks the tensor {wanted}. Download or convert the model again.")


def _check_config(config: ModelConfig) -> None:
    sizes = [(name, getattr(config, name)) for name in ("vocab_size", "width", "context")]
    for spec in config.distinct_specs:
        sizes += [(name, getattr(spec, name)) for name in ("ffn_width", "heads", "kv_heads", "head_dim")]
        sizes += [("window", spec.window)] if spec.window else []
        sizes += [("embedding_width", spec.embedding_width)] if spec.embedding_width else []
        sizes += [("RoPE width", spec.rope.width)] if spec.rope.width else []
        sizes += (
            [(name, size) for name, size in vars(spec.recurrence).items() if name != "is_tiled"]
            if spec.recurrence
            else []
        )
        sizes += (
            [(f"expert {name}", size) for name, size in vars(spec.experts).items()] if spec.experts else []
        )
    for name, size in sizes:
        if not isinstance(size, int) or size <= 0:
            raise ValueError(f"{name} is {size!r}")
        if name.endswith(("width", "_dim")) and size % BLOCK_COLUMNS:
            raise UnsupportedError(f"a {name} of {size} (not a multiple of {BLOCK_COLUMNS})")
    for spec in config.layers:
        if spec.heads % spec.kv_heads:
            raise ValueError(f"{spec.heads} query heads cannot share {spec.kv_heads} key heads")
        if (heads := spec.recurrence) and heads.value_heads % heads.key_heads:
            raise ValueError(f"{heads.value_heads} value heads cannot share {heads.key_heads} key heads")
        if spec.experts and spec.experts.chosen > spec.experts.count:
            raise ValueError(f"it chooses {spec.experts.chosen} of {spec.experts.count} experts")
    if not (config.target_width or all(config.cache_groups.values())):
        raise ValueError("a layer shares keys and values that no layer of its kind computes")
