"""A model whose headers have been read and checked, in terms that no longer depend on its format."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Literal

from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.layers import Architecture
from gemma_engine.layers.architecture import TABLES
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.models import FAMILIES, architecture_of
from gemma_engine.models.common import UnsupportedError
from gemma_engine.text import Tokenizer
from gemma_engine.types import ModelConfig, Sampling

# Chat models' files often name only one of their ends as the end-of-sequence token.
END_PIECES = frozenset({"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"})


@dataclass(frozen=True, eq=False)
class Checkpoint:
    source: str
    config: ModelConfig
    sampling: Sampling
    stop_tokens: frozenset[int]
    load_tokenizer: Callable[[], Tokenizer] = field(repr=False)
    # By role and then layer. Empty for a random model.
    tensors: Mapping[str, Mapping[int, Tensor]] = field(default_factory=dict, repr=False)
    gain_offset: float = 0.0  # to be added to the stored norm weights
    files: Mapping[Path, str] = field(default_factory=dict, repr=False)  # `stamps` of the weights' files

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.load_tokenizer()

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self.config)


def stamps(paths: Iterable[Path]) -> dict[Path, str]:
    """For each file, a text that changes when the file does. The change time gives away `cp -p`."""
    stats = {path.resolve(): path.stat() for path in paths}
    return {path: f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}" for path, stat in stats.items()}


def select_tensors(
    source: Path, config: ModelConfig, stored: Mapping[str, Tensor], format: Literal["hf", "gguf", "orbax"]
) -> dict[str, dict[int, Tensor]]:
    """Find the model's tensors among those stored, by its family's names for them in that format.

    A tensor left over is a part that the family lacks: running without it would give wrong answers.
    """
    _check_config(config)
    names, unused = FAMILIES[config.family].tensor_names, dict(stored)
    selected: dict[str, dict[int, Tensor]] = {}
    for weight, layers in architecture_of(config).stacks.values():
        for (role, shape), layer in product(weight.parts.items(), layers):
            name = getattr(names[role], format).format(layer)
            if name not in unused:
                raise ModelError(f"{source} lacks the tensor {name}. Download or convert the model again.")
            tensor = unused.pop(name)
            has_spare_rows = role in TABLES and tensor.shape[1:] == shape[1:]
            if tensor.shape != shape and not (has_spare_rows and tensor.shape > shape):
                raise ModelError(
                    f"{source}: {name} has the shape {tensor.shape}, but the settings ask for {shape}. "
                    "Use settings and weights from the same model."
                )
            selected.setdefault(role, {})[layer] = tensor
    if unused:
        raise UnsupportedError(f"the tensor {min(unused)}")
    return selected


def _check_config(config: ModelConfig) -> None:
    sizes = [(name, getattr(config, name)) for name in ("vocab_size", "width", "context")]
    for spec in dict.fromkeys(config.layers):
        sizes += [(name, getattr(spec, name)) for name in ("ffn_width", "heads", "kv_heads", "head_dim")]
        sizes += [("window", spec.window)] if spec.window else []
    for name, size in sizes:
        if not isinstance(size, int) or size <= 0:
            raise ValueError(f"{name} is {size!r}")
        if name in ("width", "ffn_width", "head_dim") and size % BLOCK_COLUMNS:
            raise UnsupportedError(f"a {name} of {size} (not a multiple of {BLOCK_COLUMNS})")
    for spec in config.layers:
        if spec.heads % spec.kv_heads:
            raise ValueError(f"{spec.heads} query heads cannot share {spec.kv_heads} key heads")
