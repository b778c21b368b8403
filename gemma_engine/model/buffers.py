"""Host arrays that are refilled for every step."""

import math

import numpy as np
from numpy.typing import DTypeLike


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """JAX copies an argument unless it starts on a 64-byte boundary."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.zeros(size + 64, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + size].view(dtype).reshape(shape)
