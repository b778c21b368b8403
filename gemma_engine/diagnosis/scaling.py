"""What a profile of a step says of its time on more threads than the machine has."""

import math
from collections.abc import Sequence
from statistics import median

from gemma_engine.kernels.pool import Job, Profile

JOB_SECONDS = 3e-6  # to start and end a job. It is supposed, from a few cache misses between distant cores


def typical(profiles: Sequence[Profile]) -> Profile:
    """The medians of like steps, job by job, since one interrupt would pass for a long task."""
    jobs = [
        Job(*map(median, zip(*alike, strict=True)))
        for alike in zip(*(profile.jobs for profile in profiles), strict=True)
    ]
    serial = median(profile.serial_seconds for profile in profiles)
    return Profile(profiles[0].threads, serial + sum(job.seconds for job in jobs if job.tasks > 1), jobs)


def predict_seconds(profile: Profile) -> float:
    """On the threads that it was cut up for, if each stays as fast as one alone: memory is no limit here."""
    shared = (job for job in profile.jobs if job.tasks > 1)
    return profile.serial_seconds + sum(JOB_SECONDS + _span(job, profile.threads) for job in shared)


def _span(job: Job, threads: int) -> float:
    rounds = math.ceil(job.tasks / threads)
    return max(job.longest_task, rounds * job.seconds / job.tasks)
