from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.router.batcher import Batcher, BatchLimits
from deployments.router.jobs import Ticket
from gemma_engine.spec import Request

LIMITS = BatchLimits(size=3, wait_s=10, tokens=100)


def queue(batcher, *lengths, now=0):
    jobs = Ticket([Request(str(length), (5,) * length, 1) for length in lengths], now).jobs
    batcher.add(jobs)
    return jobs


def test_a_small_batch_stays_open_until_its_oldest_job_has_waited():
    batcher = Batcher(LIMITS)
    jobs = queue(batcher, 1, now=5) + queue(batcher, 1, now=14)
    assert batcher.closes_at == 15
    assert batcher.take(14.9, room=8, at_once=False) == []
    assert batcher.take(15, room=8, at_once=False) == jobs


def test_a_batch_closes_at_once_for_an_idle_replica():
    batcher = Batcher(LIMITS)
    jobs = queue(batcher, 1)
    assert batcher.take(0, room=8, at_once=True) == jobs


def test_a_batch_closes_on_size_or_on_the_replicas_room():
    batcher = Batcher(LIMITS)
    jobs = queue(batcher, 1, 1, 1, 1, 1)
    assert batcher.take(0, room=8, at_once=False) == jobs[:3]
    assert batcher.take(0, room=8, at_once=False) == []
    assert batcher.take(0, room=1, at_once=False) == jobs[3:4]


def test_a_batch_closes_on_tokens_and_a_longer_prompt_travels_alone():
    batcher = Batcher(LIMITS)
    jobs = queue(batcher, 60, 40, 1, 500)
    assert [batcher.take(0, room=8, at_once=False) for _ in range(3)] == [jobs[:2], jobs[2:3], jobs[3:]]


def test_a_ticket_waits_for_as_long_as_any_of_its_jobs():
    batcher = Batcher(LIMITS)
    first, second = queue(batcher, 1, 1)
    batcher.discard(first)
    batcher.discard(first)
    assert (len(batcher), batcher.waiting_tickets) == (1, 1)
    batcher.discard(second)
    assert (len(batcher), batcher.waiting_tickets) == (0, 0)


@settings(derandomize=True)
@given(st.lists(st.integers(1, 150), max_size=30), st.integers(1, 5))
def test_every_job_leaves_once_in_order_and_within_the_limits(lengths, room):
    batcher = Batcher(LIMITS)
    jobs = queue(batcher, *lengths)
    taken = []
    while batch := batcher.take(10, room, at_once=False):
        assert len(batch) <= min(room, 3)
        assert len(batch) == 1 or sum(len(job.request.prompt) for job in batch) <= 100
        taken += batch
    assert taken == jobs
