"""The prefix cache on disk. Pages are the same bits whoever computed them, so replicas and runs can share it.

`saver` writes what sequences have computed, and `loader` reads it back into the cache, where a waiting
sequence then hits it like any other prefix. Both work on other threads, and any fault is a miss.
"""

from gemma_engine.cache.store.folder import Folder
from gemma_engine.cache.store.store import PrefixStore

__all__ = ["Folder", "PrefixStore"]
