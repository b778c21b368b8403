"""Which replica gets a job, and which running jobs make way for it."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from deployments.router.jobs import Job, Lane
from deployments.router.replica_client import ReplicaClient

TURN_TOKENS = 256  # of a reply, after which its key's only place may go to a key that has none


class Placement(NamedTuple):
    replica: ReplicaClient
    evicted: list[Job]  # they lose only time: any job can be resumed exactly


def can_run(replica: ReplicaClient, job: Job) -> bool:
    ticket = job.ticket
    card = replica.card.find(ticket.adapter)
    if not (card and replica.card.holds(job.request.prompt_lengths, job.request.max_tokens)):
        return False
    return card.tokenizer.digest == ticket.tokenizer and ticket.fingerprint in (None, card.fingerprint)


def places_held(replicas: Collection[ReplicaClient]) -> Counter[Lane]:
    return Counter(job.ticket.lane for replica in replicas for job in replica.jobs.values())


def has_had_its_turn(job: Job) -> bool:
    return len(job.generated) - job.resumed_from >= TURN_TOKENS


def place(job: Job, replicas: Collection[ReplicaClient]) -> Placement | None:
    candidates = [replica for replica in replicas if can_run(replica, job) and not replica.is_isolating]
    if not candidates:
        return None
    if job.runs_alone:
        if any(replica.is_isolating for replica in replicas):
            return None  # one suspect at a time, so that the other replicas keep serving
        replica = min(candidates, key=lambda replica: replica.outstanding_tokens)
        return Placement(replica, list(replica.jobs.values()))
    candidates = [replica for replica in candidates if replica.cargo.fits(job)]
    free = [replica for replica in candidates if replica.room]
    if len(free) == 1:  # weighing a replica goes through all its jobs
        return Placement(free[0], [])
    if free:
        # The tokens ahead of the job, and those of its own that this replica has not cached.
        return Placement(
            min(free, key=lambda replica: replica.outstanding_tokens + replica.uncached_tokens(job)), []
        )
    places = places_held(replicas)
    running = ((other, replica) for replica in candidates for other in replica.jobs.values())
    yielding = [(other, replica) for other, replica in running if _yields(other, job, places)]
    if not yielding:
        return None
    other, replica = max(yielding, key=lambda pair: _expendability(pair[0], places))
    return Placement(replica, [other])


def _yields(running: Job, waiting: Job, places: Counter[Lane]) -> bool:
    """Flex yields to all else. Within a tier, keys get equal numbers of places, and each request gets one."""
    ours = waiting.ticket.lane
    theirs = running.ticket.lane
    if theirs.flex != ours.flex:
        return theirs.flex
    if theirs == ours:
        return running.ticket.running > 1 and waiting.ticket.running == 0
    return places[theirs] > places[ours] + 1 or (not places[ours] and has_had_its_turn(running))


def _expendability(job: Job, places: Counter[Lane]) -> tuple[bool, int, int, int]:
    ticket = job.ticket
    return ticket.flex, places[ticket.lane], ticket.running, -len(job.generated)
