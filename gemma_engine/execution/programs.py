"""Programs that are compiled ahead of time, and the host arrays that are refilled for each of their runs."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

# In jaxlib 0.10.2, YNNPACK's fused reductions get a batched backward pass of the reference ops wrong.
XLA_OPTIONS: dict[str, str | bool] = {"xla_cpu_experimental_ynn_fusion_type": ""}


def compile_for(
    function: Callable[..., Any], *example: Any, donate: int | None = None
) -> jax.stages.Compiled:
    """Given other shapes than the example's, the result raises, where `jit` would stall to compile again."""
    return jax.jit(function, donate_argnums=donate, keep_unused=True).lower(*example).compile(XLA_OPTIONS)


def move_to_device(arrays: dict[str, Any]) -> dict[str, Any]:
    """For arrays that JAX must copy. It empties `arrays`, so that each is let go as soon as it is copied."""
    return {name: jax.device_put(arrays.pop(name)) for name in list(arrays)}


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """JAX copies an argument unless it starts on a 64-byte boundary."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.zeros(size + 64, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + size].view(dtype).reshape(shape)
