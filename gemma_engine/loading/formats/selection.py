"""Finding a model's tensors among those stored, by its family's names for them in that format."""

import math
import re
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Literal

from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.layers.architecture import LAYER_TABLE, TABLES
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.models import FAMILIES, architecture_of
from gemma_engine.models.common import UnsupportedError
from gemma_engine.types import ModelConfig

_PIECE = re.compile(r"(.*)\[(\d+)\]")


def select_tensors(
    source: Path, config: ModelConfig, stored: Mapping[str, Tensor], format: Literal["hf", "gguf", "orbax"]
) -> dict[str, dict[int, Tensor]]:
    """By role and then layer.

    A tensor left over is a part that the family lacks: running without it would give wrong answers.
    """
    _check_config(config)
    names, unused = FAMILIES[config.family].tensor_names, set(stored)

    def spellings(role: str, layer: int) -> list[str]:
        return [each.format(layer) for each in getattr(names[role], format).split("|")]

    selected: dict[str, dict[int, Tensor]] = {}
    for weight, layers in architecture_of(config).stacks.values():
        for (role, shape), layer in product(weight.parts.items(), layers):
            name, tensor = _find(source, stored, spellings(role, layer), shape)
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
    for layer, spec in enumerate(config.layers):
        if spec.kv == "shared":  # files keep these, though nothing reads them
            unused -= {name for role in ("key", "value", "key_norm") for name in spellings(role, layer)}
    if unused:
        raise UnsupportedError(f"the tensor {min(unused)}")
    return {role: dict(sorted(by_layer.items())) for role, by_layer in selected.items()}


def _find(
    source: Path, stored: Mapping[str, Tensor], spellings: list[str], shape: tuple[int, ...]
) -> tuple[str, Tensor]:
    """The first that is stored, and the tensor or the piece of it that this spelling means."""
    for spelling in spellings:
        if spelling in stored:
            return spelling, stored[spelling].flattened()
        if (piece := _PIECE.fullmatch(spelling)) and (tensor := stored.get(piece[1])):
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
        sizes += (
            [(f"expert {name}", size) for name, size in vars(spec.experts).items()] if spec.experts else []
        )
    for name, size in sizes:
        if not isinstance(size, int) or size <= 0:
            raise ValueError(f"{name} is {size!r}")
        if name.endswith(("width", "head_dim")) and size % BLOCK_COLUMNS:
            raise UnsupportedError(f"a {name} of {size} (not a multiple of {BLOCK_COLUMNS})")
    for spec in config.layers:
        if spec.heads % spec.kv_heads:
            raise ValueError(f"{spec.heads} query heads cannot share {spec.kv_heads} key heads")
        if spec.experts and spec.experts.chosen > spec.experts.count:
            raise ValueError(f"it chooses {spec.experts.chosen} of {spec.experts.count} experts")
    if not (config.target_width or all(config.cache_groups.values())):
        raise ValueError("a layer shares keys and values that no layer of its kind computes")
