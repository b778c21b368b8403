"""A model whose headers have been read and checked, in terms that no longer depend on its format."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gemma_engine.checkpoints.packing import BLOCK_COLUMNS
from gemma_engine.checkpoints.tensors import Tensor
from gemma_engine.errors import ModelError
from gemma_engine.spec import ModelConfig, Sampling
from gemma_engine.text import Tokenizer

# Chat models' files often name only one of their ends as the end-of-sequence token.
END_PIECES = frozenset({"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"})


@dataclass(frozen=True, eq=False)
class Checkpoint:
    source: str
    config: ModelConfig
    sampling: Sampling
    stop_tokens: frozenset[int]
    load_tokenizer: Callable[[], Tokenizer] = field(repr=False)
    # For each name in `tensor_shapes`, one tensor per layer, or just one. Empty for a random model.
    tensors: Mapping[str, list[Tensor]] = field(default_factory=dict, repr=False)
    gain_offset: float = 0.0  # to be added to the stored norm weights
    files: Mapping[Path, str] = field(default_factory=dict, repr=False)  # `stamps` of the weights' files

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.load_tokenizer()


def stamps(paths: Iterable[Path]) -> dict[Path, str]:
    """For each file, a text that changes when the file does. The change time gives away `cp -p`."""
    stats = {path.resolve(): path.stat() for path in paths}
    return {path: f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}" for path, stat in stats.items()}


def tensor_shapes(config: ModelConfig) -> dict[str, tuple[int, tuple[int, ...]]]:
    """The decoder's tensors: how many there are of each, and their shape."""
    width, ffn_width = config.width, config.ffn_width
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    once: dict[str, tuple[int, ...]] = {"embedding": (config.vocab_size, width), "final_norm": (width,)}
    if not config.tied_head:
        once["head"] = once["embedding"]
    layer: dict[str, tuple[int, ...]] = {
        "query": (queries, width),
        "key": (keys, width),
        "value": (keys, width),
        "attention_out": (width, queries),
        "gate": (ffn_width, width),
        "up": (ffn_width, width),
        "down": (width, ffn_width),
        "attention_norm": (width,),
        "ffn_norm": (width,),
    }
    if config.post_norms:
        layer |= {"post_attention_norm": (width,), "post_ffn_norm": (width,)}
    if config.qk_norm:
        layer |= {"query_norm": (config.head_dim,), "key_norm": (config.head_dim,)}
    return {name: (1, shape) for name, shape in once.items()} | {
        name: (config.layers, shape) for name, shape in layer.items()
    }


def select_tensors(
    source: Path, config: ModelConfig, stored: Mapping[str, Tensor], names: Mapping[str, str]
) -> dict[str, list[Tensor]]:
    """Find the decoder's tensors among those stored. `names` has each one's stored name, with {} for a layer.

    A tensor left over is a part that the decoder lacks: running without it would give wrong answers.
    """
    _check_config(source, config)
    unused = dict(stored)
    selected: dict[str, list[Tensor]] = {}
    for role, (count, shape) in tensor_shapes(config).items():
        for layer in range(count):
            name = names[role].format(layer)
            if name not in unused:
                raise ModelError(f"{source} lacks the tensor {name}. Download or convert the model again.")
            tensor = unused.pop(name)
            has_spare_rows = role in ("embedding", "head") and tensor.shape[1:] == shape[1:]
            if tensor.shape != shape and not (has_spare_rows and tensor.shape > shape):
                raise ModelError(
                    f"{source}: {name} has the shape {tensor.shape}, but the settings ask for {shape}. "
                    "Use settings and weights from the same model."
                )
            selected.setdefault(role, []).append(tensor)
    if unused:
        raise unsupported(source, f"the tensor {min(unused)}")
    return selected


def unsupported(source: Path | str, feature: str) -> ModelError:
    return ModelError(
        f"{source} uses {feature}, which is not supported. Choose a Gemma 3, Llama or dense Qwen3 model."
    )


def _check_config(source: Path, config: ModelConfig) -> None:
    sizes = ["vocab_size", "layers", "width", "ffn_width", "heads", "kv_heads", "head_dim", "context"]
    for name in [*sizes, "window"] if config.local_layers else sizes:
        size = getattr(config, name)
        if not isinstance(size, int) or size <= 0:
            raise ValueError(f"{name} is {size!r}")
        if name in ("width", "ffn_width", "head_dim") and size % BLOCK_COLUMNS:
            raise unsupported(source, f"a {name} of {size} (not a multiple of {BLOCK_COLUMNS})")
    if config.heads % config.kv_heads:
        raise ValueError(f"{config.heads} query heads cannot share {config.kv_heads} key heads")
