"""The store as one engine sees it: arrays by name, threads to move them, and no fault that stops anything."""

import hashlib
import logging
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np

from gemma_engine.cache.store.file import FORMAT_VERSION, DamagedError, file_size, read_arrays, write_arrays
from gemma_engine.cache.store.folder import Folder

T = TypeVar("T")

logger = logging.getLogger(__name__)

READERS = 4  # threads
SUPPOSED_BYTES_PER_S = 1e9  # until reading has been timed
LEAST_PATIENCE_S = 1.0
REST_S = 60.0  # after which a folder that was too slow gets another chance
QUIET_S = 3600.0  # without a fault, after which the next is worth a warning again
MOST_WAITING_WRITES = 1024


class CalledOffError(Exception):
    """The pages that a thread was copying are no longer its to touch."""


class PrefixStore:
    def __init__(
        self,
        folder: Folder,
        pages: Sequence[np.ndarray],
        sample_digest: bytes,
        clock: Callable[[], float],
    ) -> None:
        """`pages` is the very memory of each cache group. `sample_digest` tells how a page is laid out."""
        self.folder = folder
        self.pages = pages
        self.clock = clock
        self.is_closed = False
        self.num_faults = 0
        self.fingerprints: dict[int, str] = {}  # by the adapters' numbers
        self._sample_digest = sample_digest
        # Apart, so that no search queues behind a long read, and neither behind writes.
        self._searcher = ThreadPoolExecutor(2, "store-search")
        self._readers = ThreadPoolExecutor(READERS, "store-read")
        self._writer = ThreadPoolExecutor(1, "store-write")
        self._places_for_writes = threading.Semaphore(MOST_WAITING_WRITES)
        self._bytes_per_s = SUPPOSED_BYTES_PER_S
        self._timed_at = self._failed_at = self._hung_at = -math.inf
        self.save(folder.create)
        _keep_swept(folder, self)

    @property
    def is_resting(self) -> bool:
        return self.clock() < self._hung_at + REST_S

    def name(self, adapter: int, *content: object) -> bytes:
        identity = self.fingerprints[adapter].encode() + self._sample_digest
        text = repr((FORMAT_VERSION, identity, *content))
        return hashlib.blake2b(text.encode(), digest_size=16).digest()

    def seconds_to_read(self, size: int) -> float:
        is_fresh = self.clock() < self._timed_at + REST_S
        return size / (self._bytes_per_s if is_fresh else SUPPOSED_BYTES_PER_S)

    def search(self, work: Callable[[], T]) -> "Future[T | None]":
        """As with `load` and `save`, the result is None if the work met a fault."""
        return self._searcher.submit(self._attempt, work)

    def load(self, work: Callable[[], T]) -> "Future[T | None]":
        return self._readers.submit(self._attempt, work)

    def save(self, work: Callable[[], T]) -> "Future[T | None] | None":
        if not self._places_for_writes.acquire(blocking=False):
            self._report("it is too slow to write")
            return None
        future = self._writer.submit(self._attempt, work)
        future.add_done_callback(lambda _: self._places_for_writes.release())
        return future

    def give_up_waiting(self) -> None:
        self._hung_at = self.clock()
        self._report("it is too slow to read")

    def close(self) -> None:
        """The pages may be gone, so no thread begins to copy any more, or keeps what it has."""
        self.is_closed = True

    def write(self, name: bytes, size: int, arrays: Iterable[np.ndarray]) -> None:
        """Inside `save`."""
        with self.folder.writing(name, file_size(size)) as file:
            write_arrays(file, name, size, arrays)

    @contextmanager
    def reading(self, name: bytes, count: int, buffer: np.ndarray) -> Iterator[Iterator[np.ndarray]]:
        """Inside `load`. Gives the buffer `count` times, and then raises if the file was damaged."""
        started = self.clock()
        try:
            with self.folder.open(name) as file:
                yield read_arrays(file, name, count, buffer)
        except FileNotFoundError:
            raise CalledOffError from None  # it has been evicted, which is no fault
        except DamagedError:
            with suppress(OSError):
                self.folder.discard_damaged(name)
            raise
        self._learn_speed(count * buffer.nbytes, started)

    def _learn_speed(self, size: int, started: float) -> None:
        now = self.clock()
        seconds = (max(now - started, 1e-6) + self.seconds_to_read(size)) / 2
        self._bytes_per_s = size / seconds
        self._timed_at = now

    def _attempt(self, work: Callable[[], T]) -> T | None:
        try:
            return None if self.is_closed else work()
        except CalledOffError:
            pass
        except DamagedError:
            self._report("a file in it was damaged")
        except OSError as error:
            self._report(error.strerror or repr(error))
        except Exception:
            logger.exception("The prefix store failed.")
        return None

    def _report(self, cause: str) -> None:
        now = self.clock()
        is_news = now > self._failed_at + QUIET_S
        self._failed_at = now
        self.num_faults += 1
        if is_news:
            logger.warning(describe_fault(self.folder, cause))


def describe_fault(folder: Folder, cause: str) -> str:
    return (
        f"The prefix store {folder.path} has a fault: {cause}. Prompts that it cannot supply are read again."
    )


def _keep_swept(folder: Folder, store: PrefixStore) -> None:
    """For as long as the store exists, since files must expire while nothing is asked, too."""
    is_gone = threading.Event()
    weakref.finalize(store, is_gone.set)

    def sweep() -> None:
        while not is_gone.is_set():
            with suppress(OSError):  # which writing reports
                folder.sweep_if_due()
            is_gone.wait(folder.sweep_period_s)

    threading.Thread(target=sweep, name="store-sweep", daemon=True).start()
