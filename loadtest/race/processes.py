"""A contender is a tree of processes: measure its memory, and end all of it."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

import psutil

SAMPLE_SECONDS = 5  # reading PSS walks the page tables, on the cores that are being raced on
EXIT_SECONDS = 30

T = TypeVar("T")


def tree_memory(pid: int) -> int:
    """Bytes of PSS, in which a page that several processes map is counted once in all."""
    total = 0
    for process in _tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def with_peak_memory(pid: int, work: Callable[[], T]) -> tuple[T, int]:
    """Do the work, and also give the most memory that the tree was seen to hold during it or at its end."""
    samples = []
    done = threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            samples.append(tree_memory(pid))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        result = work()
    finally:
        done.set()
        sampler.join()
    return result, max([*samples, tree_memory(pid)])


def end_tree(pid: int) -> None:
    """Ask the root to exit, then kill what is left, so that none of it slows the next contender."""
    tree = _tree(pid)
    if not tree:
        return
    with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        tree[0].terminate()
        tree[0].wait(EXIT_SECONDS)
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _tree(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []
