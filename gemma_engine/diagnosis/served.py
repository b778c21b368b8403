"""The served path, scheduler and cache included, on given tokens or on one block's given input."""

from collections.abc import Iterable
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from gemma_engine.cache.layout import CacheLayout, pages_for
from gemma_engine.cache.manager import CacheManager
from gemma_engine.cache.sequence import Sequence
from gemma_engine.model.runner import Runner
from gemma_engine.ops.native import NativeOps
from gemma_engine.scheduler import Scheduler
from gemma_engine.spec import EngineOptions, ModelConfig

OPTIONS = EngineOptions(max_batch=4)


class Session:
    """An empty cache before a runner that was built with `OPTIONS`."""

    def __init__(self, runner: Runner, layout: CacheLayout, step_tokens: int = OPTIONS.step_tokens) -> None:
        self._runner = runner
        self._scheduler = Scheduler(CacheManager(layout, step_tokens, True), OPTIONS.max_batch, step_tokens)

    def outputs(
        self,
        tokens: Iterable[int],
        first: int = 0,
        one_by_one: bool = False,
        beside: Iterable[Iterable[int]] = (),
    ) -> np.ndarray:
        """The decoder's output from position `first` on. What comes before may be a prefix hit."""
        tokens = list(tokens)
        sequence = Sequence("ours", tokens[: first + 1] if one_by_one else tokens, first)
        sequences = [*(Sequence("other", other, 0) for other in beside), sequence]
        for each in sequences:
            self._scheduler.add(each)
        rows: list[np.ndarray] = []
        while first + len(rows) < len(tokens):
            chunks = self._scheduler.schedule()
            owners = [chunk.sequence for chunk in chunks for _ in chunk.read_positions]
            hidden = self._runner.run(chunks).hidden
            rows += [row for row, owner in zip(hidden, owners, strict=True) if owner is sequence]
            if first + len(rows) == len(sequence.tokens) < len(tokens):
                sequence.tokens.append(tokens[len(sequence.tokens)])
            for chunk in chunks:
                self._scheduler.complete(chunk)
        for each in sequences:
            self._scheduler.remove(each)
        return np.stack(rows)


class _GivenInput(NativeOps):
    def embed(self, table: Array, tokens: Array, rows: Array | int, *, scale: float) -> Array:
        return table[tokens]


def block_runner(
    config: ModelConfig, arrays: dict[str, np.ndarray], variant: str, layer: int, x: np.ndarray
) -> tuple[Runner, CacheLayout]:
    """A model of that layer alone, whose token i stands for x[i], and which has no final norm."""
    is_local = layer in config.local_layers
    config = replace(config, layers=1, local_layers=(0,) if is_local else ())
    weights = {
        name: array[layer : layer + 1] for name, array in arrays.items() if name not in ("head", "screen")
    }
    weights |= {"embedding": x, "final_norm": np.zeros((0, 0), np.float32)}
    pages = OPTIONS.max_batch * pages_for(len(x))
    layout = CacheLayout(len(x), config.window if is_local else 0, pages, pages if is_local else 0)
    return Runner(config, jax.device_put(weights), _GivenInput(variant), layout, OPTIONS), layout
