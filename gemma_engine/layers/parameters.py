"""A model's arrays as the parameters of Flax modules.

A parameter is a whole stack, which a kernel takes with the index of a layer: to scan over its first axis
would make XLA copy each layer's weights. Its shape depends on the type in which its matrices are packed, so
a module is told how they are stored.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

# By the name of an array, something with its shape and dtype; or, for a mixed stack, a tree of such things.
Storage = Mapping[str, Any]


def storage_of(arrays: Mapping[str, Any]) -> Storage:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), dict(arrays))


def declare(module: nn.Module, storage: Storage, names: Iterable[str]) -> dict[str, Array]:
    return {name: module.param(name, _zeros, storage[name]) for name in names}


def _zeros(key: Array, storage: Any) -> Any:
    return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), storage)
