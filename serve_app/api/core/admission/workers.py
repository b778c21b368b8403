"""The threads on which requests are prepared. Keys take turns at them, and small work passes large."""

import asyncio
import heapq
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from gemma_engine.core.turns import Turns
from gemma_engine.system.memory import release_free_memory

T = TypeVar("T")

THREADS = 3  # for light work, and as many again for heavy work. More would only fight for the GIL
THREADS_PER_KEY = THREADS - 1  # so that one is free for whoever comes next
LIGHT_BYTES = 16 << 20
TRIM_PERIOD_S = 1.0
BYTES_PER_SECOND = 5 << 20  # within a key, work lets smaller work pass for as long as its size gives


@dataclass(order=True)
class _Task:
    due: float
    key_name: str = field(compare=False)
    size: int = field(compare=False)
    may_start: asyncio.Future[None] = field(compare=False)


class _Pool:
    def __init__(self, name: str, limit: int) -> None:
        self.limit = limit  # on the sizes of all that run at once
        self._threads = ThreadPoolExecutor(THREADS, name)
        self._waiting: dict[str, list[_Task]] = {}  # a heap for each key
        self._running: Counter[str] = Counter()
        self._bytes = 0
        self._turns = Turns()  # by seconds

    async def run(self, work: Callable[[], T], key_name: str, size: int) -> T:
        loop = asyncio.get_running_loop()
        task = _Task(loop.time() + size / BYTES_PER_SECOND, key_name, size, loop.create_future())
        heapq.heappush(self._waiting.setdefault(key_name, []), task)
        self._start_what_fits()
        try:
            await task.may_start
        except asyncio.CancelledError:
            if task.may_start.cancelled():
                self._start_what_fits()  # it may have been in the way
            else:
                self._end(task, 0)
            raise

        def end(outcome: asyncio.Future[T]) -> None:
            outcome.exception()  # or, were the caller gone, asyncio would log it
            self._end(task, loop.time() - started)

        started = loop.time()
        outcome = loop.run_in_executor(self._threads, work)
        outcome.add_done_callback(end)
        return await asyncio.shield(outcome)  # its thread and memory are in use until it ends

    def _start_what_fits(self) -> None:
        """Nobody overtakes a task that lacks memory, or the largest might never find any."""
        while self._running.total() < THREADS and (task := self._next_in_turn()):
            if self._bytes + task.size > self.limit:
                return
            heapq.heappop(self._waiting[task.key_name])
            self._running[task.key_name] += 1
            self._bytes += task.size
            task.may_start.set_result(None)

    def _next_in_turn(self) -> _Task | None:
        for tasks in self._waiting.values():
            while tasks and tasks[0].may_start.cancelled():
                heapq.heappop(tasks)
        self._waiting = {name: tasks for name, tasks in self._waiting.items() if tasks}
        names = [name for name in self._waiting if self._running[name] < THREADS_PER_KEY]
        if not names:
            return None
        return self._waiting[min(names, key=lambda name: (self._running[name], self._turns.had(name)))][0]

    def _end(self, task: _Task, seconds: float) -> None:
        self._running[task.key_name] -= 1
        self._bytes -= task.size
        self._turns.charge(task.key_name, seconds)
        self._start_what_fits()


class Workers:
    """A piece of work has a size: the memory that it takes while it runs. Together they stay in `limit`."""

    def __init__(self, limit: int) -> None:
        self._light = _Pool("light", THREADS * LIGHT_BYTES)
        self._heavy = _Pool("heavy", limit - self._light.limit)
        self._trim_at = 0.0

    @property
    def largest(self) -> int:
        return self._heavy.limit

    async def run(self, work: Callable[[], T], key_name: str, size: int) -> T:
        """Work that is said to be larger than `largest` runs alone."""
        if size <= LIGHT_BYTES:
            return await self._light.run(work, key_name, size)
        return await self._heavy.run(partial(self._run_heavy, work), key_name, min(size, self.largest))

    def _run_heavy(self, work: Callable[[], T]) -> T:
        """Each thread's allocator keeps what it has freed, so their peaks would otherwise add up."""
        if time.monotonic() > self._trim_at:
            self._trim_at = time.monotonic() + TRIM_PERIOD_S
            release_free_memory()
        return work()
