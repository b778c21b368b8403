"""How many pages each cache group has, and how large they are."""

import math
from dataclasses import dataclass

import numpy as np

from gemma_engine.kernels.layout import PAGE_TOKENS
from gemma_engine.types import CacheSpec, ModelConfig

TYPICAL_TOKENS = 1024  # the length of sequence that a cache is sized for


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def most_pages(spec: CacheSpec, tokens: int, step_tokens: int) -> int:
    """That a sequence of this length holds at once. A window needs a step's tokens too, at any alignment."""
    if spec.state:
        return 1
    return (
        min(pages_for(tokens), pages_for(spec.window - 1 + step_tokens) + 1)
        if spec.window
        else pages_for(tokens)
    )


@dataclass(frozen=True)
class GroupLayout:
    """A page holds `PAGE_TOKENS` tokens for all the layers of its group, or one sequence's state."""

    spec: CacheSpec
    layers: int
    pages: int

    @property
    def shape(self) -> tuple[int, ...]:
        if self.spec.state:
            return self.layers, self.pages, self.spec.state
        return self.layers, self.pages, self.spec.kv_heads, 2, PAGE_TOKENS, self.spec.head_dim

    @property
    def dtype(self) -> str:
        """A state is not rounded, or its bits would depend on where steps end."""
        return "float32" if self.spec.state else "float16"

    @property
    def page_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * self.layers * math.prod(self.shape[2:])


@dataclass(frozen=True)
class CacheLayout:
    context: int
    groups: tuple[GroupLayout, ...]  # in the order of `ModelConfig.cache_groups`

    @property
    def size_in_bytes(self) -> int:
        return sum(group.pages * group.page_bytes for group in self.groups)

    def sequences_of(self, tokens: int) -> int:
        """How many sequences of this length can decode at once."""
        return min(group.pages // most_pages(group.spec, tokens, 1) for group in self.groups)


def layout_for(config: ModelConfig, context: int, step_tokens: int, sequences: int) -> CacheLayout:
    """Room for that many typical sequences, and at least for one that fills the context."""

    def pages(spec: CacheSpec) -> int:
        if spec.state:
            return sequences + max(2, sequences // 4)  # the rest are for snapshots
        longest, typical = (
            most_pages(spec, context, step_tokens + config.longest_block),
            most_pages(spec, min(context, TYPICAL_TOKENS), 1),
        )
        # A window is so short that one long prompt can be read beside all the others.
        return longest + (sequences - 1) * typical if spec.window else max(longest, sequences * typical)

    groups = (GroupLayout(spec, layers, pages(spec)) for spec, layers in config.cache_groups.items())
    return CacheLayout(context, tuple(groups))
