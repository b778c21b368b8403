"""The cores that this thread may run on."""

import os
from pathlib import Path
from typing import NamedTuple

from gemma_engine.system import cgroup


class Core(NamedTuple):
    id: int  # its lowest CPU, whether or not that one is in the affinity mask
    cpus: tuple[int, ...]  # its hardware threads that are
    numa_node: int


def physical_cores(root: Path = Path("/")) -> list[Core]:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[int, Core] = {}
    for cpu in sorted(allowed):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        try:
            first = int(
                (folder / "topology/thread_siblings_list").read_text().replace("-", ",").split(",")[0]
            )
        except OSError:
            first = cpu
        node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        cores[first] = Core(first, (*cores[first].cpus, cpu) if first in cores else (cpu,), node)
    return list(cores.values())


def numa_nodes() -> int:
    """Of the whole machine."""
    return max(1, len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, capped by the cgroup's quota: more threads than that only get throttled."""
    cores = len(physical_cores(root))
    quota = cgroup.cpu_quota(root)
    return cores if quota is None else max(1, min(cores, int(quota)))
