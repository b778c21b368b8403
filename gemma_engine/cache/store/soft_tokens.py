"""Soft tokens in the store. Without them, a hit that ends before a picture's end would need the tower."""

import weakref
from concurrent.futures import Future
from functools import partial

import numpy as np

from gemma_engine.cache.store.store import PrefixStore
from gemma_engine.types import Span


def save_soft_tokens(store: PrefixStore, adapter: int, span: Span, values: np.ndarray) -> None:
    """Unless they are evicted before their turn, or a slow disk would pile up gigabytes of them."""
    name = store.name(adapter, span.digest)
    if_still_kept = weakref.ref(values)

    def write() -> None:
        if (kept := if_still_kept()) is not None:
            store.write(name, kept.nbytes, [kept])

    store.save(write)


def load_soft_tokens(store: PrefixStore, adapter: int, span: Span, width: int) -> "Future[np.ndarray | None]":
    name = store.name(adapter, span.digest)

    def read() -> np.ndarray | None:
        if not store.folder.has(name):
            return None
        with store.reading(name, 1, np.empty((span.stop - span.start, width), np.float32)) as arrays:
            (values,) = arrays
        store.save(partial(store.folder.renew, name))
        return values

    return store.search(read)  # it is too small to queue behind pages
