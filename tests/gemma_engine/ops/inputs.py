import jax.numpy as jnp
import numpy as np

from gemma_engine.loading.packing.panels import pack_matrix


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def stack(layers, outputs, inputs, precision):
    return jnp.stack(
        [pack_matrix(matrix, precision) for matrix in normal(layers, outputs, inputs) / inputs**0.5]
    )
