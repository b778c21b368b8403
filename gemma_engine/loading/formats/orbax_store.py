"""The arrays of an Orbax checkpoint, each restored alone, so that the whole is never in memory."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from gemma_engine.errors import ModelError


class Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    restore: Callable[[], np.ndarray]


def open_leaves(folder: Path) -> dict[str, Leaf]:
    """Every array, unread, by its path in the tree."""
    _check_index(folder)
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler())

    def restore(keys: list[str], metadata: Any) -> np.ndarray:
        def alone(leaf: Any) -> Any:
            return reduce(lambda tree, key: {key: tree}, reversed(keys), leaf)

        options = ocp.RestoreArgs(restore_type=np.ndarray)
        arguments = ocp.args.PyTreeRestore(alone(metadata), alone(options), partial_restore=True)
        try:
            (array,) = jax.tree.leaves(checkpointer.restore(folder, args=arguments))
        except Exception as error:  # Orbax wraps the errors of its store in the base class
            raise ModelError(
                f"{folder}: {'/'.join(keys)} is damaged. Download or copy the model again."
            ) from error
        return array

    leaves = {}
    for path, metadata in jax.tree.leaves_with_path(checkpointer.metadata(folder).item_metadata.tree):
        keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
        if isinstance(metadata, ocp.metadata.ArrayMetadata):
            leaves["/".join(keys)] = Leaf(
                metadata.shape, np.dtype(metadata.dtype), partial(restore, keys, metadata)
            )
    return leaves


def _check_index(folder: Path) -> None:
    """Orbax opens all arrays at once, and gives up at the first fault. Each other then prints a traceback."""
    if not any(folder.glob("*.ocdbt")) and not any(folder.glob("ocdbt.process_*")):
        return  # each array has a folder of its own
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder.resolve()}/"}}
    with suppress(ValueError):
        if tensorstore.KvStore.open(store).result().list().result():
            return
    raise ModelError(f"{folder}: its index is damaged. Download or copy the model again.")
