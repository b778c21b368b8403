"""The memory that this process can still take."""

import psutil

from gemma_engine.system import cgroup

GIB = 2**30


def available_memory() -> int:
    free, left = psutil.virtual_memory().available, cgroup.memory_left()
    return free if left is None else min(free, left)
