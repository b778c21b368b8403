"""Loading on every core. NumPy and xxhash let go of the interpreter for all but a moment of each call."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from gemma_engine.system.topology import usable_cores

T = TypeVar("T")

_QUEUED_EACH = 8


def in_threads(calls: Iterable[Callable[[], T]]) -> list[T]:
    """Calls are taken only a little ahead of the threads, since making one may read a whole tensor."""
    threads = usable_cores()
    results = []
    started: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for call in calls:
            started.append(pool.submit(call))
            if len(started) > _QUEUED_EACH * threads:
                results += [started.popleft().result() for _ in range(len(started) // 2)]
        return results + [future.result() for future in started]
