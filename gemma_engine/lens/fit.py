"""Fits a Jacobian lens on a text, and can be killed and started again."""

import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from gemma_engine.errors import ModelError
from gemma_engine.layers import Architecture
from gemma_engine.lens.differentiator import FIRST_POSITION, Differentiator
from gemma_engine.lens.file import write_whole
from gemma_engine.loading import Weights
from gemma_engine.text import Tokenizer
from gemma_engine.types import Rope

logger = logging.getLogger(__name__)

TEXT_TOKENS = 128
DIMENSIONS_AT_ONCE = 32  # every width is a multiple
SAVE_EVERY_S = 30.0
_PROGRESS_VERSION = 1


def cut_texts(tokenizer: Tokenizer, corpus: str, count: int) -> list[tuple[int, ...]]:
    """Up to `count` pieces of `TEXT_TOKENS`, evenly spread and not overlapping. Only a first may be short."""
    texts: list[tuple[int, ...]] = []
    start = 0
    for index in range(count):
        if start < (spread := index * len(corpus) // count):
            start = max(spread, corpus.find(" ", spread, spread + 32))
        tokens, supplied = tokenizer.encode_prompt(corpus[start : start + 32 * TEXT_TOKENS])
        if texts and len(tokens) < TEXT_TOKENS:
            break
        texts.append(tokens[:TEXT_TOKENS])
        start += len(tokenizer.decode(tokens[supplied:TEXT_TOKENS]))
    if len(texts[0]) < FIRST_POSITION + 2:
        raise ModelError(
            f"The text has {len(texts[0])} tokens, too few to fit on. Give some pages of ordinary prose: "
            f"{TEXT_TOKENS} tokens make one text, and ten texts a first lens."
        )
    return texts


class Fit:
    """Goes on from `progress_file`, if that exists. `done` and `total` count backward passes."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        texts: list[tuple[int, ...]],
        first_layer: int,
        progress_file: Path,
    ) -> None:
        config = architecture.config
        self._model = Differentiator(architecture, weights.arrays)
        self._texts = texts
        self._width = config.width
        self._file = progress_file
        self._layers = range(first_layer, len(config.layers) - 1)
        digest = weights.plain_digest()
        identity = f"({_PROGRESS_VERSION}, {digest!r}, {_describe(architecture)}, {texts}, {self._layers})"
        self._job = hashlib.sha256(identity.encode()).hexdigest()
        self._sums = np.zeros((len(self._layers), config.width, config.width), np.float32)
        self.done = 0
        self.total = len(texts) * config.width
        if progress_file.exists():
            self._resume()

    def run(self, on_passes: Callable[[int], object]) -> dict[int, np.ndarray]:
        """J, by layer."""
        due = self._save()  # so that a folder that cannot be written shows now
        for text in self._texts[self.done // self._width :]:
            outputs = self._model.outputs(text)
            for first in range(self.done % self._width, self._width, DIMENSIONS_AT_ONCE):
                dimensions = range(first, first + DIMENSIONS_AT_ONCE)
                self._sums[:, dimensions] += self._model.rows(outputs, dimensions, self._layers.start)
                self.done += len(dimensions)
                if time.monotonic() >= due or self.done == self.total:
                    due = self._save()
                on_passes(len(dimensions))
        return dict(zip(self._layers, self._sums / len(self._texts), strict=True))

    def _save(self) -> float:
        """Says when to save next: seldom enough that a large lens is not always being written."""
        started = time.monotonic()
        write_whole(self._file, {"sums": self._sums}, {"job": self._job, "done": self.done})
        return time.monotonic() + max(SAVE_EVERY_S, 20 * (time.monotonic() - started))

    def _resume(self) -> None:
        with suppress(OSError, SafetensorError, KeyError, TypeError), safe_open(self._file, "numpy") as file:
            if file.metadata()["job"] == self._job:
                logger.info("Resuming from %s", self._file)
                self._sums = file.get_tensor("sums")
                self.done = int(file.metadata()["done"])
                return
        raise ModelError(
            f"{self._file} is not the progress of a fit with this model, text and settings. "
            "Give those that it was started with, choose another output, or delete it."
        )


def _describe(architecture: Architecture) -> str:
    """The model as version 1 of the progress file spells it. A long fit must outlive an upgrade."""
    config = architecture.config
    last = architecture.config.layers[-1]
    windowed = tuple(index for index, spec in enumerate(config.layers) if spec.window)
    local = config.layers[windowed[0]] if windowed else None
    fields = {
        "family": config.family,
        "vocab_size": config.vocab_size,
        "layers": len(config.layers),
        "width": config.width,
        **{name: getattr(last, name) for name in ("ffn_width", "heads", "kv_heads", "head_dim")},
        "context": config.context,
        "query_scale": last.query_scale,
        "rope": next((spec.rope for spec in config.layers if not spec.window), None),
        **{
            name: getattr(config, name) for name in ("norm_eps", "embedding_scale", "activation", "tied_head")
        },
        "qk_norm": "query_norm" in architecture.stacks,
        "post_norms": "post_ffn_norm" in architecture.stacks,
        "local_layers": windowed,
        "window": local.window if local else 0,
        "local_rope": local and local.rope,
    }
    return f"ModelConfig({', '.join(f'{name}={_spell(value)}' for name, value in fields.items())})"


def _spell(value: object) -> str:
    """Field by field, so that a new one changes nothing."""
    if isinstance(value, Rope):
        return f"Rope(base={value.base!r}, divisors={value.divisors!r})"
    return repr(value)
