"""Finding the tensors of a decoder or a tower among those stored, by their names in that format."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np

from gemma_engine.errors import ModelError
from gemma_engine.layers import Stack, Weight
from gemma_engine.layers.architecture import LAYER_TABLE, TABLES
from gemma_engine.loading.formats.config_checks import check_config
from gemma_engine.loading.formats.spelling import Opener, Shape, Spelling, spellings_of
from gemma_engine.loading.formats.tensors import Tensor, whole_tensor
from gemma_engine.models import FAMILIES, architecture_of
from gemma_engine.models.common import Format, TensorNames, UnsupportedError
from gemma_engine.types import ModelConfig

Selected = dict[str, dict[int, Tensor]]  # by role and then layer

_LARGEST = np.finfo(np.float32).max


def select_tensors(
    source: Path, config: ModelConfig, stored: Mapping[str, Tensor], format: Format
) -> Selected:
    """Those of a decoder."""
    check_config(config)
    return select(
        source,
        architecture_of(config).stacks,
        FAMILIES[config.family].tensor_names,
        stored,
        format,
        head_dims=[spec.head_dim for spec in config.layers],
        ignored=never_read(config, format),
    )


def never_read(config: ModelConfig, format: Format) -> set[str]:
    """What files keep for layers that use another's keys and values."""
    names = FAMILIES[config.family].tensor_names
    sharing = [layer for layer, spec in enumerate(config.layers) if spec.kv == "shared"]
    unread = product(("key", "value", "key_norm"), sharing)
    return {each.text for role, layer in unread for each in spellings_of(names[role], format, layer)}


def select(
    source: Path,
    stacks: Mapping[str, Stack],
    names: Mapping[str, TensorNames],
    stored: Mapping[str, Tensor],
    format: Format,
    *,
    head_dims: Sequence[int],
    ignored: Collection[str] = (),
) -> Selected:
    """A tensor left over is a part that we lack: running without it would give wrong answers."""
    open_stack = lru_cache(1)(lambda tensor: tensor.open())  # a stack of layers is restored once for them all
    selected: Selected = {}
    unused = set(stored).difference(ignored)
    for weight, layers in stacks.values():
        for role, layer in product(weight.parts, layers):
            spellings = spellings_of(names[role], format, layer)
            shape = _as_matrix(weight.stored_shape(role))
            name, tensor = _find(source, stored, spellings, role, shape, head_dims, layer, open_stack)
            selected.setdefault(role, {})[layer] = _padded(tensor, weight) if weight.axes else tensor
            unused.discard(name)
    if unused:
        raise UnsupportedError(f"the tensor {min(unused)}")
    return {role: dict(sorted(by_layer.items())) for role, by_layer in selected.items()}


def converted(tensors: Selected, conversions: Mapping[str, Callable[[np.ndarray], np.ndarray]]) -> Selected:
    """`conversions` are by role."""
    return tensors | {
        role: {layer: each.mapped(conversions[role]) for layer, each in tensors[role].items()}
        for role in conversions.keys() & tensors.keys()
    }


def _find(
    source: Path,
    stored: Mapping[str, Tensor],
    spellings: list[Spelling],
    role: str,
    shape: Shape,
    head_dims: Sequence[int],
    layer: int,
    open_stack: Opener,
) -> tuple[str, Tensor]:
    """By the first spelling that gives that shape. Also gives the name under which it is stored."""
    present = [found for spelling in spellings if (found := spelling.among(stored))]
    if not present:
        wanted = " or ".join(spelling.name for spelling in spellings)
        raise ModelError(f"{source} lacks the tensor {wanted}. Download or convert the model again.")
    for spelling in present:
        tensor = spelling.extract(stored[spelling.name], shape, head_dims[layer], open_stack)
        if tensor and (fitted := _fitted(tensor, role, shape, len(head_dims))):
            return spelling.name, fitted
    first = stored[present[0].name]
    raise ModelError(
        f"{source}: {first.name} has the shape {first.shape}, but the settings ask for {shape}. "
        "Use settings, weights and any tower from the same model."
    )


def _as_matrix(shape: Shape) -> Shape:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape


def _fitted(tensor: Tensor, role: str, shape: Shape, num_layers: int) -> Tensor | None:
    """A table may have spare rows, and that of per-layer embeddings may have all of a token's in one row."""
    if role == LAYER_TABLE and tensor.shape[1:] == (num_layers * shape[1],):
        tensor = tensor.narrowed(shape[1])
    has_spare_rows = role in TABLES and tensor.shape[1:] == shape[1:] and tensor.shape > shape
    return tensor if tensor.shape == shape or has_spare_rows else None


def _padded(tensor: Tensor, weight: Weight) -> Tensor:
    places = [axis.places for axis in weight.axes or ()]

    def compute() -> np.ndarray:
        values = tensor.read().reshape(tensor.shape)
        padded = np.zeros(weight.shape, np.float32)
        padded[np.ix_(*places)] = values.clip(-_LARGEST, _LARGEST) if weight.is_bound else values
        return padded

    return whole_tensor(tensor.name, weight.shape, compute)
