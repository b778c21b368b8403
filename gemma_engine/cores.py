"""How many threads this process can really keep busy."""

import os
from pathlib import Path

from gemma_engine import cgroup


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores in the affinity mask, capped by the cgroup's quota: more threads only get throttled."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = len({_siblings(cpu, root) for cpu in cpus})
    quota = cgroup.cpu_quota(root)
    return cores if quota is None else max(1, min(cores, int(quota)))


def _siblings(cpu: int, root: Path) -> str:
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
