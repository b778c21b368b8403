"""The cores that this thread may run on, as plain data, so that a test or a plan can describe any machine."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gemma_engine.system import cgroup
from gemma_engine.types import Seat

_HOSTS_PROCESSES = "pid:[4026531836]"  # Linux gives its first namespace of process ids this fixed number


class Core(NamedTuple):
    node: int  # NUMA
    id: int  # its lowest CPU, whether or not that one is in the affinity mask
    cpus: tuple[int, ...]  # its hardware threads that are


@dataclass(frozen=True)
class Topology:
    cores: tuple[Core, ...]  # in order
    quota: float | None = None  # in CPUs, if a cgroup allows less than those cores could do
    is_shared: bool = False  # with other containers, whose claims to cores cannot be seen from this one

    @classmethod
    def even(cls, cores: int, nodes: int = 1) -> Topology:
        """Of a machine that is only described, and has no CPUs to pin threads to."""
        return cls(tuple(Core(id * nodes // cores, id, ()) for id in range(cores)))

    @property
    def nodes(self) -> dict[int, list[Core]]:
        nodes: dict[int, list[Core]] = {}
        for core in self.cores:
            nodes.setdefault(core.node, []).append(core)
        return nodes

    @property
    def usable_cores(self) -> int:
        """More threads than the quota would only get throttled."""
        return len(self.cores) if self.quota is None else max(1, min(len(self.cores), int(self.quota)))

    def describe(self) -> str:
        nodes = f" in {len(self.nodes)} NUMA nodes" if len(self.nodes) > 1 else ""
        quota = f", under a quota of {self.quota:g}" if self.quota is not None else ""
        return f"{len(self.cores)} {'core' if len(self.cores) == 1 else 'cores'}{nodes}{quota}"

    def seats(self, threads: int) -> list[Seat]:
        """They are pinned only if they take every core. Otherwise another process may choose the same few."""
        if threads == len(self.cores) and self.quota is None:
            return [Seat(core.node, core.cpus) for core in self.cores]
        return [Seat(self.cores[0].node)] * threads


def read_topology(root: Path = Path("/")) -> Topology:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[int, Core] = {}
    for cpu in sorted(allowed):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        first = min(_cpu_list(folder / "topology/thread_siblings_list"), default=cpu)
        node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        cores[first] = Core(node, first, (*cores[first].cpus, cpu) if first in cores else (cpu,))

    quota = cgroup.cpu_quota(root)
    if quota is not None and quota >= len(allowed):
        quota = None
    has_own_cpus = set(allowed) < set(_cpu_list(root / "sys/devices/system/cpu/online"))
    is_shared = quota is not None or (_is_in_container(root) and not has_own_cpus)
    return Topology(tuple(sorted(cores.values())), quota, is_shared)


def usable_cores() -> int:
    return read_topology().usable_cores


def processor_name() -> str:
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1].strip()
    return platform.machine()


def numa_nodes() -> int:
    """Of the whole machine."""
    return max(1, len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))))


def _is_in_container(root: Path) -> bool:
    try:
        return (root / "proc/self/ns/pid").readlink().name != _HOSTS_PROCESSES
    except OSError:
        return False


def _cpu_list(path: Path) -> Iterator[int]:
    """From a file that reads like "0-3,8"."""
    with suppress(OSError):
        for span in path.read_text().split(","):
            first, _, last = span.partition("-")
            yield from range(int(first), int(last or first) + 1)
