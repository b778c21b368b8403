"""The float type that NumPy lacks."""

import numpy as np


def bfloat16() -> np.dtype:
    """Importing it takes 0.4 s, which a process that only reads a model's headers need not spend."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)
