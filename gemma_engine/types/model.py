"""The shape of a model, whatever its family or file."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

Precision = Literal["bf16", "q8", "q4"]
WeightType = Precision | Literal["q5_0", "q4_k", "q5_k", "q6_k"]  # the others are only ever kept from a file
Activation = Literal["silu", "gelu"]

PRECISIONS: tuple[Precision, ...] = get_args(Precision)  # the widest first


@dataclass(frozen=True)
class Rope:
    """Pair `i` of a head turns by `position * base ** (-2i / head_dim) / divisors[i]`."""

    base: float
    divisors: tuple[float, ...] = (1.0,)  # one for all pairs (linear scaling), or one each


@dataclass(frozen=True)
class CacheSpec:
    """What a layer keeps of each token, and for how long. Layers with equal specs are one cache group."""

    kv_heads: int
    head_dim: int
    window: int


@dataclass(frozen=True)
class LayerSpec:
    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int
    query_scale: float  # multiplies q . k
    rope: Rope
    window: int = 0  # a query sees keys at distances 0 to window - 1; with 0, all of them

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.kv_heads, self.head_dim, self.window)


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    width: int
    context: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float = 1e-6
    embedding_scale: float = 1.0
    activation: Activation = "silu"
    tied_head: bool = True

    @cached_property
    def cache_groups(self) -> Counter[CacheSpec]:
        """How many layers each group has, in the order of their first layers."""
        return Counter(layer.cache for layer in self.layers)
