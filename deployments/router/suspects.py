"""Finding a request that crashes replicas, at little cost to those that only happened to be there.

A reply is the same every time, so such a request cannot get past the token at which it crashed. One that
does is innocent. Those that see two crashes before that go back a few at a time, beside ordinary work.
After a third a request runs alone: the replica gives back what other routers have sent it, and says so. A
fourth crash is then its own fault.
"""

from collections.abc import Iterable

from deployments.router.jobs import Job
from deployments.router.replica_client import ReplicaClient

# More than one, since a replica dies with tokens unsent. If it had more still, the next crash comes sooner.
CLEARING_TOKENS = 8


class Suspects:
    def __init__(self) -> None:
        self._places = 1  # how many may run at once. It doubles as they are cleared

    def accuse(self, job: Job) -> None:
        job.crashes += 1
        job.cleared_at = len(job.generated) + CLEARING_TOKENS
        self._places = 1

    def clear(self, job: Job, has_ended: bool) -> bool:
        """Forget its crashes if it has got far enough. Gives whether that makes way for others."""
        if not job.crashes or not (has_ended or len(job.generated) >= job.cleared_at):
            return False
        was_suspect = job.is_suspect
        job.crashes = 0
        self._places += was_suspect
        return was_suspect

    def must_wait(self, job: Job, replicas: Iterable[ReplicaClient]) -> bool:
        running = (other for replica in replicas for other in replica.jobs.values() if other.is_suspect)
        return job.is_suspect and len(list(running)) >= self._places
