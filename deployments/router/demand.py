"""The requests that have chosen one generation. While it has any, it is neither rested nor retired."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Demand:
    def __init__(self, on_first: Callable[[], None]) -> None:
        self._on_first = on_first
        self._requests: Counter[str | None] = Counter()  # by their adapter's key
        self._clock = asyncio.get_running_loop().time
        self._idle_since = self._clock()

    @property
    def requests(self) -> int:
        return self._requests.total()

    @property
    def adapters(self) -> frozenset[str]:
        return frozenset(filter(None, self._requests))

    @property
    def idle_s(self) -> float:
        return 0.0 if self._requests else self._clock() - self._idle_since

    @contextmanager
    def of(self, adapter_key: str | None) -> Iterator[None]:
        if not self._requests:
            self._on_first()
        self._requests[adapter_key] += 1
        try:
            yield
        finally:
            self._requests[adapter_key] -= 1
            if not self._requests[adapter_key]:
                del self._requests[adapter_key]
            self._idle_since = self._clock()
