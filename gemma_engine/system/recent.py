"""A cache that threads share, which forgets what was used longest ago."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    def __init__(self, capacity: int) -> None:
        """`capacity` bounds the sum of its entries' sizes."""
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()  # the latest used last
        self._room = capacity
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def keep(self, key: Hashable, value: T, size: int = 1) -> None:
        """Of two threads that have worked out the same entry, the first one's stays."""
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, size
                self._room -= size
            while self._room < 0:
                _, (_, oldest) = self._entries.popitem(last=False)
                self._room += oldest
