"""Whether a config that a file has given describes a model at all, and one that the kernels can run."""

from collections.abc import Iterator
from dataclasses import asdict

from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.models.common import UnsupportedError
from gemma_engine.types import LayerSpec, ModelConfig


def check_config(config: ModelConfig) -> None:
    for name, size in _sizes(config):
        if not isinstance(size, int) or size <= 0:
            raise ValueError(f"{name} is {size!r}")
        if name.endswith(("width", "_dim")) and size % BLOCK_COLUMNS:
            raise UnsupportedError(f"a {name} of {size} (not a multiple of {BLOCK_COLUMNS})")
    for spec in config.distinct_specs:
        _check_sharing(spec)
    if not (config.target_width or all(config.cache_groups.values())):
        raise ValueError("a layer shares keys and values that no layer of its kind computes")


def _sizes(config: ModelConfig) -> Iterator[tuple[str, object]]:
    for name in ("vocab_size", "width", "context"):
        yield name, getattr(config, name)
    for spec in config.distinct_specs:
        for name in ("ffn_width", "heads", "kv_heads", "head_dim"):
            yield name, getattr(spec, name)
        optional = {
            "window": spec.window,
            "per_layer_width": spec.per_layer_width,
            "RoPE width": spec.rope.width,
        }
        yield from ((name, size) for name, size in optional.items() if size is not None)
        if spec.recurrence:
            yield from ((name, size) for name, size in asdict(spec.recurrence).items() if name != "is_tiled")
        if spec.experts:
            yield from ((f"expert {name}", size) for name, size in asdict(spec.experts).items())


def _check_sharing(spec: LayerSpec) -> None:
    if spec.heads % spec.kv_heads:
        raise ValueError(f"{spec.heads} query heads cannot share {spec.kv_heads} key heads")
    if (heads := spec.recurrence) and heads.value_heads % heads.key_heads:
        raise ValueError(f"{heads.value_heads} value heads cannot share {heads.key_heads} key heads")
    if spec.experts and spec.experts.chosen > spec.experts.count:
        raise ValueError(f"it chooses {spec.experts.chosen} of {spec.experts.count} experts")
