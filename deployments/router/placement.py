"""Which replica gets a job, and which running jobs make way for it."""

from collections.abc import Collection
from typing import NamedTuple

from deployments.router.jobs import Job
from deployments.router.replica_client import ReplicaClient


class Placement(NamedTuple):
    replica: ReplicaClient
    evicted: list[Job]  # they lose only time: any job can be resumed exactly


def can_run(replica: ReplicaClient, job: Job) -> bool:
    ticket = job.ticket
    if ticket.adapter and ticket.adapter not in replica.card.adapters:  # it is from before a redeploy
        return False
    if not replica.card.holds(job.request.prompt_lengths, job.request.max_tokens):
        return False
    card = replica.card.of(ticket.adapter)
    return card.tokenizer.digest == ticket.tokenizer and ticket.fingerprint in (None, card.fingerprint)


def place(job: Job, replicas: Collection[ReplicaClient]) -> Placement | None:
    candidates = [replica for replica in replicas if can_run(replica, job) and not replica.is_isolating]
    if not candidates:
        return None
    if job.runs_alone:
        if any(replica.is_isolating for replica in replicas):
            return None  # one suspect at a time, so that the other replicas keep serving
        replica = min(candidates, key=lambda replica: replica.outstanding_tokens)
        return Placement(replica, list(replica.jobs.values()))
    if free := [replica for replica in candidates if replica.room]:
        # The tokens ahead of the job, and those of its own that this replica has not cached.
        return Placement(
            min(free, key=lambda replica: replica.outstanding_tokens + replica.uncached_tokens(job)), []
        )
    yielding = [
        (other, replica) for replica in candidates for other in replica.jobs.values() if _yields(other, job)
    ]
    if not yielding:
        return None
    other, replica = max(yielding, key=lambda pair: _expendability(pair[0]))
    return Placement(replica, [other])


def _yields(running: Job, waiting: Job) -> bool:
    """Flex yields to all else; within a tier, a request with several places yields to one with none."""
    if running.ticket.flex != waiting.ticket.flex:
        return running.ticket.flex
    return running.ticket.running > 1 and waiting.ticket.running == 0


def _expendability(job: Job) -> tuple[bool, int, int]:
    return job.ticket.flex, job.ticket.running, -len(job.generated)
