"""Disjoint cores for the replicas on one node. Ray counts CPUs, but does not say which.

A claim is a lock on a file, so it ends with its process, however that dies.
"""

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import IO, NamedTuple, Self

from deployments.settings import ModelSettings
from gemma_engine.system.topology import Core, Topology

logger = logging.getLogger(__name__)

DYING_S = 15.0

Claims = dict[Core, IO[str]]


class Claimant(NamedTuple):
    """A replica starts while the one that it replaces still runs, and would find no free cores.

    So it may take those of another generation in its own line.
    """

    line: str
    generation: str

    @classmethod
    def of(cls, model: ModelSettings, generation: str) -> Self:
        """Models on demand are one line, since they take turns."""
        return (
            cls("", f"{generation} {os.getpid()}") if model.on_demand else cls(model.served_name, generation)
        )

    def may_follow(self, holder: "Claimant") -> bool:
        return bool(self.generation) and self.line == holder.line and self.generation != holder.generation


ALONE = Claimant("", "")


def choose(free: Sequence[Core], count: int) -> list[Core]:
    """Within the NUMA node that fits most tightly, or else over as few neighbouring nodes as possible.

    The nodes of a socket have neighbouring numbers.
    """
    nodes = list(Topology(tuple(free)).nodes.values())
    if fitting := [cores for cores in nodes if len(cores) >= count]:
        return min(fitting, key=len)[:count]
    runs = (nodes[first:end] for first, end in combinations(range(len(nodes) + 1), 2))
    fewest = min((run for run in runs if sum(map(len, run)) >= count), key=len)
    return [core for cores in sorted(fewest, key=len, reverse=True) for core in cores][:count]


def claim(cores: Sequence[Core], count: int, folder: Path, claimant: Claimant = ALONE) -> Claims:
    """`count` of `cores`, held for as long as the files stay open; or none, if too few can be had."""
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    with (folder / "choosing").open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        files: Claims = {core: (folder / f"core-{core.id}").open("a") for core in cores}
        free = [core for core, file in files.items() if _is_free(file)]
        usable = [
            core
            for core, file in files.items()
            if core in free or claimant.may_follow(_holder_of(Path(file.name)))
        ]
        enough = next((each for each in (free, usable) if len(each) >= count), None)
        for core in files.keys() - (choose(enough, count) if enough else ()):
            files.pop(core).close()
        for file in files.values():
            fcntl.flock(file, fcntl.LOCK_SH)
            file.truncate(0)
            print(*claimant, sep="\n", end="", file=file, flush=True)
    return files


def pin_thread(
    threads: int,
    topology: Topology,
    pins: bool | None = None,
    claimant: Claimant = ALONE,
    siblings: int | None = None,
    folder: Path | None = None,
) -> tuple[int, Claims]:
    """Confine this thread, and those it will start, to cores of its own. Gives how many threads to run.

    Its generation should have no more than so many `siblings`, besides itself.
    """
    cores = topology.cores
    if topology.quota is not None:
        if threads > topology.quota:
            logger.warning(
                "%d threads were asked for, but the cgroup allows %g cores.", threads, topology.quota
            )
        threads = max(1, min(threads, int(topology.quota)))
    # Containers cannot see each other's claims, so all would pin themselves to the first cores.
    if pins is False or (pins is None and topology.is_shared):
        return threads, {}
    if not hasattr(os, "sched_setaffinity"):
        return threads, {}
    folder = folder or Path(tempfile.gettempdir(), f"gemma-serve-cores-{os.getuid()}")
    try:
        claims = _claim_patiently(cores, threads, folder, claimant, siblings)
    except OSError as error:
        logger.warning("Cores cannot be claimed (%s), so this replica shares them.", error)
        return threads, {}
    if claims:
        os.sched_setaffinity(0, {cpu for core in claims for cpu in core.cpus})
    else:
        logger.warning(
            "It needs %d of the node's %d cores, but too few are free, so this replica shares them.",
            threads,
            len(cores),
        )
    return threads, claims


def _claim_patiently(
    cores: Sequence[Core], count: int, folder: Path, claimant: Claimant, siblings: int | None
) -> Claims:
    """Serve may start a frozen replica's replacement before it has killed that one."""

    def has_dying_sibling() -> bool:
        holders = [_holder_of(folder / f"core-{core.id}") for core in cores]
        return siblings is not None and holders.count(claimant) > siblings * count

    deadline = time.monotonic() + DYING_S
    while not (claims := claim(cores, count, folder, claimant)):
        if not has_dying_sibling() or time.monotonic() > deadline:
            return claim(cores, count, folder, claimant)  # it may have died just now
        time.sleep(0.1)
    return claims


def _is_free(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _holder_of(core: Path) -> Claimant:
    """The latest."""
    line, _, generation = core.read_text().rpartition("\n")
    return Claimant(line, generation)
