"""A text run through the decoder, for benchmarks that look at every position's logits."""

from collections.abc import Sequence as Tokens

import numpy as np

from gemma_engine.cache.manager import CacheManager
from gemma_engine.cache.sequence import Sequence
from gemma_engine.loading import LoadedModel
from gemma_engine.scheduler import Scheduler
from gemma_engine.spec import EngineOptions

OPTIONS = EngineOptions(max_batch=1)


def hidden_states(model: LoadedModel, tokens: Tokens[int]) -> np.ndarray:
    """The head's input at each position, for a model loaded with `OPTIONS`."""
    scheduler = Scheduler(CacheManager(model.layout, OPTIONS.step_tokens, False), 1, OPTIONS.step_tokens)
    scheduler.add(Sequence("text", tokens, read_from=0))
    parts: list[np.ndarray] = []
    while sum(map(len, parts)) < len(tokens):
        (chunk,) = scheduler.schedule()
        parts.append(model.runner.run([chunk]))
        scheduler.complete(chunk)
    return np.concatenate(parts)
