"""What a model will take in memory, and how large a cache and context fit beside it. Needs no JAX."""

import bisect
from dataclasses import dataclass

import psutil

from gemma_engine import cgroup
from gemma_engine.cache.layout import PAGE_TOKENS, CacheLayout, pages_for, window_pages
from gemma_engine.checkpoints import Checkpoint, packed_bytes
from gemma_engine.errors import ModelError
from gemma_engine.spec import EngineOptions, ModelConfig

GIB = 2**30
PROCESS_BYTES = GIB // 2  # Python, JAX, Ray and the tokenizer
TYPICAL_TOKENS = 1024  # by default, the pool holds `max_batch` sequences of this length
SHORTEST_CONTEXT = 2048  # a context that has to shrink below this is an error instead


@dataclass(frozen=True)
class MemoryPlan:
    layout: CacheLayout
    weight_bytes: int
    cache_bytes: int
    total_bytes: int  # the expected peak of one replica

    @property
    def context(self) -> int:
        return self.layout.context


def available_memory() -> int:
    free, left = psutil.virtual_memory().available, cgroup.memory_left()
    return free if left is None else min(free, left)


def plan_memory(
    checkpoint: Checkpoint, options: EngineOptions, available_bytes: int | None = None
) -> MemoryPlan:
    config, weights = checkpoint.config, packed_bytes(checkpoint, options.precision)
    available = available_memory() if available_bytes is None else available_bytes
    fixed = weights + _working_bytes(config, options)
    # Left to choose, leave a tenth of what remains to everything else on the machine.
    room = options.cache_bytes or int(0.9 * (available - fixed))

    def size(context: int, sequences: int) -> int:
        return _layout(config, options, context, sequences).size_in_bytes(config)

    wanted = options.max_context or config.context
    if wanted > config.context:
        raise ModelError(f"--max-context is {wanted}, but this model's context is {config.context} tokens.")
    shortest = options.max_context or min(wanted, PAGE_TOKENS if options.cache_bytes else SHORTEST_CONTEXT)
    cache = options.cache_bytes or size(shortest, 1)
    if fixed + cache > available or (size(shortest, 1) > room and not options.cache_bytes):
        raise ModelError(
            f"Too little memory: the model needs {(fixed + cache) / GIB:.1f} GiB "
            f"({weights / GIB:.1f} for weights and {cache / GIB:.1f} for the cache), "
            f"and {available / GIB:.1f} GiB are available. "
            "Choose a lower --precision, a shorter --max-context or a smaller model."
        )
    if size(shortest, 1) > room:
        raise ModelError(
            f"A cache of {room} bytes cannot hold one sequence of {shortest} tokens, which takes "
            f"{size(shortest, 1)}. Make the cache larger or --max-context shorter."
        )

    context = bisect.bisect(range(1, wanted + 1), room, key=lambda tokens: size(tokens, 1))
    most = room if options.cache_bytes else options.max_batch
    layout = _layout(
        config, options, context, bisect.bisect(range(1, most + 1), room, key=lambda n: size(context, n))
    )
    return MemoryPlan(layout, weights, layout.size_in_bytes(config), fixed + layout.size_in_bytes(config))


def _layout(config: ModelConfig, options: EngineOptions, context: int, sequences: int) -> CacheLayout:
    """Room for that many typical sequences, and at least for one that fills the context."""
    window = config.window if config.local_layers else 0
    typical = pages_for(min(context, TYPICAL_TOKENS))
    local_pages = min(pages_for(context), window_pages(window, options.step_tokens))
    local_pages += (sequences - 1) * min(typical, window_pages(window, 1))
    return CacheLayout(context, window, max(pages_for(context), sequences * typical), local_pages)


def _working_bytes(config: ModelConfig, options: EngineOptions) -> int:
    """The process itself, a step's activations, and at most a matrix for each layer of a lens."""
    row = 4 * config.width + 2 * config.ffn_width + 2 * (config.heads + config.kv_heads) * config.head_dim
    lens = 2 * config.layers * config.width**2 if options.lens else 0
    return PROCESS_BYTES + 4 * row * options.step_tokens + lens
