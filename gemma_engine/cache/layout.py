"""How many pages there are, and how large."""

import math
from dataclasses import dataclass

from gemma_engine.spec import ModelConfig

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def window_pages(window: int, step_tokens: int) -> int:
    """The most local pages that a sequence holds: its window and a step's tokens, at any alignment."""
    return pages_for(window - 1 + step_tokens) + 1 if window else 0


@dataclass(frozen=True)
class CacheLayout:
    """A page holds `PAGE_TOKENS` tokens for all the layers of one kind."""

    context: int
    window: int  # 0 when there are no local layers
    global_pages: int
    local_pages: int

    def sequences_of(self, tokens: int) -> int:
        """How many sequences of this length can decode at once."""
        fitting = self.global_pages // pages_for(tokens)
        local = min(pages_for(tokens), window_pages(self.window, 1))
        return min(fitting, self.local_pages // local) if local else fitting

    def pool_shapes(self, config: ModelConfig) -> list[tuple[int, ...]]:
        """Global, then local. An unused pool keeps one page, so that it can still be indexed."""
        local_layers = len(config.local_layers)
        kinds = (config.layers - local_layers, self.global_pages), (local_layers, self.local_pages)
        return [
            (max(layers, 1), max(pages, 1), config.kv_heads, 2, PAGE_TOKENS, config.head_dim)
            for layers, pages in kinds
        ]

    def size_in_bytes(self, config: ModelConfig) -> int:
        return sum(2 * math.prod(shape) for shape in self.pool_shapes(config))
