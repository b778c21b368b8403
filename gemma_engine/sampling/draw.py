"""What to do with one row's logits. All of it follows from a request and its tokens so far."""

from __future__ import annotations

import hashlib
from array import array
from typing import NamedTuple

import numpy as np

from gemma_engine.types import Penalties, Sampling

SHORTLIST = 64  # Gemma's own top_k, and the largest that common clients send by default


class Draw(NamedTuple):
    sampling: Sampling | None = None  # None draws no token
    chance: float = 0.0  # where in [0, 1) the token lies along the filtered distribution
    alternatives: int | None = None  # normalise the logits, and find this many of the best
    # These change the logits for the draw alone, in this order. A shortlist takes none of them.
    bias: tuple[array[int], array[float]] | None = None  # tokens, each once, and amounts
    penalties: Penalties | None = None
    history: array[int] | None = None  # for the penalties: the prompt, and the reply so far
    prompt_length: int = 0
    allowed: np.ndarray | None = None  # uint16, a bit for each token. The head applies it to a shortlist


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1). With no generator state to lose, a sequence can be resumed anywhere."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def fits_shortlist(sampling: Sampling) -> bool:
    return sampling.temperature == 0 or 0 < sampling.top_k <= SHORTLIST
