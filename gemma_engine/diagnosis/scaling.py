"""What a profile of a step says of its time on more threads than the machine has."""

import math

from gemma_engine.kernels.pool import Job, Profile

JOB_SECONDS = 3e-6  # to start and end a job. It is supposed, from a few cache misses between distant cores


def predict_seconds(profile: Profile) -> float:
    """On the threads that it was cut up for, if each stays as fast as one alone: memory is no limit here."""
    shared = (job for job in profile.jobs if job.tasks > 1)
    return profile.serial_seconds + sum(JOB_SECONDS + _span(job, profile.threads) for job in shared)


def _span(job: Job, threads: int) -> float:
    rounds = math.ceil(job.tasks / threads)
    return max(job.longest_task, rounds * job.seconds / job.tasks)
