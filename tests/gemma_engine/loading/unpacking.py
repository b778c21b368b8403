"""The packed layout read back by index arithmetic, sharing nothing with the code that writes it."""

import numpy as np
from ml_dtypes import bfloat16


def precision_of(packed):
    return {1024: "bf16", 544: "q8", 288: "q4"}[packed.shape[-1]]


def unpack(packed):
    """uint8 [out / 16, in / 32, B] -> float32 [out, in]"""
    packed = np.ascontiguousarray(packed)
    r, k = np.ogrid[:16, :32]
    if precision_of(packed) == "bf16":
        blocks = packed.view(bfloat16)[..., k // 2 * 32 + r * 2 + k % 2].astype(np.float32)
    else:
        if precision_of(packed) == "q8":
            values = packed.view(np.int8)[..., k // 4 * 64 + r * 4 + k % 4]
        else:
            pairs = packed[..., k // 8 * 64 + r * 4 + k % 4]
            values = np.where(k % 8 < 4, pairs % 16, pairs // 16).astype(np.int8) - 8
        blocks = values * packed.view(np.float16)[..., -16:, None].astype(np.float32)
    return blocks.swapaxes(1, 2).reshape(16 * len(packed), -1)
