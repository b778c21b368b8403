"""What the conformer hears: the logarithms of a clip's loudness in 128 bands, a hundred times a second."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gemma_engine.ops import Int, Ops
from gemma_engine.types.audio import SAMPLE_RATE

if TYPE_CHECKING:
    from jax import Array

HOP = 160  # samples between frames, each of which is two hops long
BANDS = 128

_FFT_SIZE = 512
_FLOOR = 0.001


def count_frames(num_samples: Int) -> Int:
    """A frame counts only if one more sample follows it."""
    return (num_samples - 1) // HOP


def spectrogram(ops: Ops, samples: Array) -> Array:
    """[frames, BANDS]: a frame for each hop but the last. A clip's first starts a hop before it does."""
    arrays = samples.__array_namespace__()
    hops = samples.reshape(-1, HOP)
    hann = np.hanning(2 * HOP + 1)[:-1].astype(np.float32)
    frames = arrays.concat([hops[:-1], hops[1:]], axis=1) * hann
    padded = arrays.pad(frames, ((0, 0), (0, _FFT_SIZE - 2 * HOP)))
    return ops.log_mel(padded, arrays.asarray(_mel_filters()), len(padded), floor=_FLOOR)


def _mel_filters() -> np.ndarray:
    """[frequencies, BANDS]: triangles of height 1, evenly spaced on HTK's scale."""
    highest = SAMPLE_RATE / 2
    corners = 700 * (np.geomspace(1, 1 + highest / 700, BANDS + 2) - 1)
    frequencies = np.linspace(0, highest, _FFT_SIZE // 2 + 1)
    triangles = [np.interp(frequencies, corners[band : band + 3], [0, 1, 0]) for band in range(BANDS)]
    return np.stack(triangles, axis=1).astype(np.float32)
