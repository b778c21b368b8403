"""Which replica gets a job, and which running jobs make way for it."""

from collections.abc import Collection
from typing import NamedTuple

from deployments.router.jobs import Job
from deployments.router.worker import Worker


class Placement(NamedTuple):
    worker: Worker
    evicted: list[Job]  # they lose only time: any job can be resumed exactly


def can_run(worker: Worker, job: Job) -> bool:
    ticket, card = job.ticket, worker.card
    return card.tokenizer.digest == ticket.tokenizer and ticket.fingerprint in (None, card.fingerprint)


def place(job: Job, workers: Collection[Worker]) -> Placement | None:
    candidates = [worker for worker in workers if can_run(worker, job) and not worker.is_isolating]
    if not candidates:
        return None
    if job.runs_alone:
        if any(worker.is_isolating for worker in workers):
            return None  # one suspect at a time, so that the other replicas keep serving
        worker = min(candidates, key=lambda worker: worker.outstanding_tokens)
        return Placement(worker, list(worker.jobs.values()))
    if free := [worker for worker in candidates if worker.room]:
        # The tokens ahead of the job, and those of its own that this replica has not seen.
        return Placement(
            min(free, key=lambda worker: worker.outstanding_tokens + worker.unseen_tokens(job)), []
        )
    yielding = [
        (other, worker) for worker in candidates for other in worker.jobs.values() if _yields(other, job)
    ]
    if not yielding:
        return None
    other, worker = max(yielding, key=lambda pair: _expendability(pair[0]))
    return Placement(worker, [other])


def _yields(running: Job, waiting: Job) -> bool:
    """Flex yields to all else; within a tier, a request with several places yields to one with none."""
    if running.ticket.flex != waiting.ticket.flex:
        return running.ticket.flex
    return running.ticket.running > 1 and waiting.ticket.running == 0


def _expendability(job: Job) -> tuple[bool, int, int]:
    return job.ticket.flex, job.ticket.running, -len(job.generated)
