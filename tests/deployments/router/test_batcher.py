import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.router.batcher import Batcher, BatchLimits
from deployments.router.jobs import Ticket
from gemma_engine.types import Request

LIMITS = BatchLimits(size=3, wait_s=10, tokens=100)


def queue(batcher, *lengths, now=0, flex=False):
    jobs = Ticket([Request(str(length), (5,) * length, 1) for length in lengths], now, flex=flex).jobs
    for job in jobs:
        batcher.add(job)
    return jobs


def take_all(batcher):
    return [job for job in batcher.in_turn() if not batcher.discard(job)]


def test_a_small_batch_stays_open_until_its_oldest_job_has_waited():
    batcher = Batcher(LIMITS)
    queue(batcher, 1, now=5)
    queue(batcher, 1, now=14)
    assert batcher.closes_at(room=8) == 15


@pytest.mark.parametrize(("lengths", "room"), [((1, 1, 1), 8), ((1,), 1), ((60, 40), 8)])
def test_a_batch_closes_on_size_on_the_replicas_room_or_on_tokens(lengths, room):
    batcher = Batcher(LIMITS)
    queue(batcher, *lengths, now=5)
    assert batcher.closes_at(room) == 0


@pytest.mark.parametrize(
    ("lengths", "chosen"),
    [([], []), ([500, 60, 1, 40], [0, 2, 3]), ([1, 60, 41], [0, 2]), ([1, 500], [0]), ([5] * 9, [0, 1, 2])],
)
def test_a_call_takes_the_oldest_prompt_and_the_shortest_that_fit(lengths, chosen):
    assert LIMITS.choose(lengths) == chosen


def test_resumed_work_goes_first_then_requests_take_turns_and_flex_is_last():
    batcher = Batcher(LIMITS)
    flex, bulk, chat = queue(batcher, 1, flex=True), queue(batcher, 1, 1, 1, now=1), queue(batcher, 1, now=2)
    resumed = queue(Batcher(LIMITS), 1, now=3)
    batcher.resume(*resumed)
    assert take_all(batcher) == [*resumed, bulk[0], *chat, *bulk[1:], *flex]


def test_a_ticket_waits_for_as_long_as_any_of_its_jobs():
    batcher = Batcher(LIMITS)
    first, second = queue(batcher, 3, 4)
    batcher.discard(first)
    batcher.discard(first)
    assert (len(batcher), batcher.tickets.total(), batcher.tokens.total()) == (1, 1, 4)
    batcher.discard(second)
    assert (len(batcher), batcher.tickets.total(), batcher.tokens.total()) == (0, 0, 0)


@settings(derandomize=True)
@given(st.lists(st.lists(st.integers(1, 150), min_size=1, max_size=6), max_size=6))
def test_every_job_leaves_once_in_its_tickets_order(tickets):
    batcher = Batcher(LIMITS)
    queued = [queue(batcher, *lengths) for lengths in tickets]
    taken = take_all(batcher)
    for jobs in queued:
        assert [job for job in taken if job in jobs] == jobs
    assert not batcher
