"""Fits a Jacobian lens on a text, and can be killed and started again."""

import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice, product
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from gemma_engine.checkpoints import Checkpoint, Weights
from gemma_engine.errors import ModelError
from gemma_engine.readouts.lens.file import write_whole
from gemma_engine.readouts.lens.jacobian import FIRST_POSITION, Differentiator
from gemma_engine.text import Tokenizer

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


def fit_lens(
    checkpoint: Checkpoint,
    weights: Weights,
    texts: list[tuple[int, ...]],
    first_layer: int,
    progress_file: Path,
    on_progress: Callable[[int, int], object],
) -> dict[int, np.ndarray]:
    """J for each layer from `first_layer`. `on_progress` gets the backward passes done, and the total."""
    config = checkpoint.config
    layers = range(first_layer, config.layers - 1)
    job = hashlib.sha256(
        repr((_PROGRESS_VERSION, weights.digest, config, texts, layers)).encode()
    ).hexdigest()
    sums, done = _resume(progress_file, job) or (np.zeros((len(layers), *[config.width] * 2), np.float32), 0)

    def save() -> float:
        """Says when to save next: seldom enough that a large lens is not always being written."""
        started = time.monotonic()
        write_whole(progress_file, {"sums": sums}, {"job": job, "done": done})
        return time.monotonic() + max(SAVE_EVERY_S, 20 * (time.monotonic() - started))

    due, total = save(), len(texts) * config.width  # a folder that cannot be written shows now
    on_progress(done, total)
    model, current, outputs = Differentiator(config, weights.arrays), None, []
    pieces = product(texts, range(0, config.width, DIMENSIONS_AT_ONCE))
    for text, first in islice(pieces, done // DIMENSIONS_AT_ONCE, None):
        if text != current:
            current, outputs = text, model.outputs(text)
        dimensions = range(first, first + DIMENSIONS_AT_ONCE)
        sums[:, dimensions] += model.rows(outputs, dimensions, first_layer)
        done += DIMENSIONS_AT_ONCE
        if time.monotonic() >= due or done == total:
            due = save()
        on_progress(done, total)
    sums /= len(texts)
    return dict(zip(layers, sums, strict=True))


def _resume(path: Path, job: str) -> tuple[np.ndarray, int] | None:
    if not path.exists():
        return None
    with suppress(OSError, SafetensorError, KeyError, TypeError), safe_open(path, "numpy") as file:
        if file.metadata()["job"] == job:
            logger.info("Resuming from %s", path)
            return file.get_tensor("sums"), int(file.metadata()["done"])
    raise ModelError(
        f"{path} is not the progress of a fit with this model, text and settings. "
        "Give those that it was started with, choose another output, or delete it."
    )
