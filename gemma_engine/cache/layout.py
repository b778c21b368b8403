"""How many pages each cache group has, and how large they are."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from gemma_engine.kernels.layout import PAGE_TOKENS, page_shape
from gemma_engine.types import MAX_GROUP_SIZE, CacheSpec, KeyValueSpec, ModelConfig, StateSpec

TYPICAL_TOKENS = 1024  # the length of sequence that a cache is sized for
# Room for earlier prompts has one of each for so many of their tokens.
TOKENS_PER_WINDOW = 8192
TOKENS_PER_SNAPSHOT = 2048


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def most_pages(spec: CacheSpec, tokens: int, step_tokens: int) -> int:
    """That a sequence of this length holds at once. A window needs a step's tokens too, at any alignment."""
    if isinstance(spec, StateSpec):
        return 1
    if spec.window:
        return min(pages_for(tokens), pages_for(spec.window - 1 + step_tokens) + 1)
    return pages_for(tokens)


@dataclass(frozen=True)
class GroupLayout:
    """A page holds `PAGE_TOKENS` tokens for all the layers of its group, or one sequence's state."""

    spec: CacheSpec
    num_layers: int
    pages: int  # that it can count on
    spare_pages: int = 0  # that it may take too, while the machine has memory free

    @property
    def all_pages(self) -> int:
        return self.pages + self.spare_pages

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.spec, StateSpec):
            return self.num_layers, self.all_pages, self.spec.size
        return self.num_layers, self.all_pages, *page_shape(self.spec.kv_heads, self.spec.head_dim)

    @property
    def dtype(self) -> str:
        """A state is not rounded, or its bits would depend on where steps end."""
        return "float32" if isinstance(self.spec, StateSpec) else "int16"

    @property
    def page_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * self.num_layers * math.prod(self.shape[2:])


@dataclass(frozen=True)
class CacheLayout:
    context: int
    groups: tuple[GroupLayout, ...]  # in the order of `ModelConfig.cache_groups`

    @property
    def size_in_bytes(self) -> int:
        return sum(group.pages * group.page_bytes for group in self.groups)

    @property
    def spare_bytes(self) -> int:
        return sum(group.spare_pages * group.page_bytes for group in self.groups)

    @property
    def prefix_tokens(self) -> int:
        """Of long prompts, that it can keep while nothing runs. Short ones may run out of windows first."""
        pages = [(g.spec.window, g.all_pages) for g in self.groups if isinstance(g.spec, KeyValueSpec)]
        without_window = [count for window, count in pages if not window]
        return PAGE_TOKENS * min(without_window or [count for _, count in pages])

    def with_room(self, tokens: int) -> "CacheLayout":
        """With pages for that many more tokens of long prompts."""
        groups = (replace(each, pages=each.pages + _prefix_pages(each.spec, tokens)) for each in self.groups)
        return replace(self, groups=tuple(groups))

    def with_spare_room(self, tokens: int) -> "CacheLayout":
        groups = (replace(each, spare_pages=_prefix_pages(each.spec, tokens)) for each in self.groups)
        return replace(self, groups=tuple(groups))

    def sequences_of(self, tokens: int) -> int:
        """How many sequences of this length can decode at once."""
        return min(group.all_pages // most_pages(group.spec, tokens, 1) for group in self.groups)

    def holds(self, lengths: Collection[int], step_tokens: int) -> bool:
        """Whether sequences of these lengths can be computed together, if nothing else is."""
        for group in self.groups:
            needed = sum(most_pages(group.spec, length, step_tokens) for length in lengths)
            if isinstance(group.spec, StateSpec):
                needed += len(lengths)  # each may start from a snapshot
            if needed > group.pages:
                return False
        return True


def layout_for(config: ModelConfig, context: int, step_tokens: int, sequences: int) -> CacheLayout:
    """Room for that many typical sequences, and at least for one that fills the context."""

    def pages(spec: CacheSpec) -> int:
        if isinstance(spec, StateSpec):
            snapshots = max(2, sequences // 4)
            return max(sequences + snapshots, 2 * MAX_GROUP_SIZE)
        longest = most_pages(spec, context, step_tokens + config.longest_block)
        typical = most_pages(spec, min(context, TYPICAL_TOKENS), 1)
        if not spec.window:
            return max(longest, sequences * typical)
        # A window is so short that one long prompt can be read beside all the others, or beside its partner.
        return max(longest + (sequences - 1) * typical, min(sequences, MAX_GROUP_SIZE) * longest)

    groups = (GroupLayout(spec, count, pages(spec)) for spec, count in config.cache_groups.items())
    return CacheLayout(context, tuple(groups))


def _prefix_pages(spec: CacheSpec, tokens: int) -> int:
    if isinstance(spec, StateSpec):
        return tokens // TOKENS_PER_SNAPSHOT
    if spec.window:
        return tokens // TOKENS_PER_WINDOW * most_pages(spec, tokens, PAGE_TOKENS)
    return tokens // PAGE_TOKENS
