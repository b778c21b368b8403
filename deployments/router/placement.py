"""Which replica gets the next batch, and how large it may be."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from deployments.router.worker import Worker


class Placement(NamedTuple):
    worker: Worker
    room: int


def place(workers: Iterable[Worker], waiting: int) -> Placement | None:
    """Choose the replica with the least outstanding tokens among those that have room."""
    candidates = [worker for worker in workers if worker.room]
    if not candidates:
        return None
    worker = min(candidates, key=lambda worker: worker.outstanding_tokens)
    # A burst is shared among the idle replicas, or one would take all of it and the others stay idle.
    idle = sum(not candidate.jobs for candidate in candidates)
    return Placement(worker, min(worker.room, math.ceil(waiting / idle)) if idle > 1 else worker.room)
