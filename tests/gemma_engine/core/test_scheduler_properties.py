"""Whatever the traffic, the right pages are read, and both waiting and work are bounded."""

import math
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from gemma_engine.cache.layout import pages_for
from tests.gemma_engine.core.simulation import Simulation, window_pages

LONGEST = 150  # of a prompt and its reply

runs = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 40)), min_size=1, max_size=3)
prompts = runs.map(lambda runs: [token for token, count in runs for _ in range(count)])
requests = st.fixed_dictionaries(
    {
        "prompt": prompts,
        "new_tokens": st.integers(1, 30),
        "priority": st.integers(0, 2),
        "flex": st.booleans(),
        "negative": st.none() | prompts,
        "owner": st.sampled_from("aaab"),
    }
)
actions = st.one_of(
    st.tuples(st.just("add"), requests),
    st.tuples(st.just("step"), st.lists(st.integers(0, 2), max_size=3)),
    st.tuples(st.just("abort"), st.integers(0, 7)),
)


class Audited(Simulation):
    """Checks the bounds at every step."""

    def __init__(self, **options):
        super().__init__(**options)
        self.steps_waited = Counter()  # by each ordinary stream, since it was last served
        self.num_lost = Counter()  # tokens that each request had in the cache when it was preempted
        self.num_preemptions = Counter()
        preempt = self.scheduler._preempt

        def preempt_and_count(group):
            assert len(self.scheduler.running) > 1 or group.flex, "the first in line must always go on"
            self.num_lost[group.id] += sum(sequence.computed for sequence in group.sequences)
            self.num_preemptions[group.id] += 1
            preempt(group)

        self.scheduler._preempt = preempt_and_count

    def step(self, guesses=()):
        streams = {
            group.id: group.cost for group in self.scheduler.running if group.is_decoding and not group.flex
        }
        groups = [group for group in (*self.scheduler.running, *self.scheduler.waiting) if not group.flex]
        is_contested = {each.owner for each in groups} != {
            each.owner for each in groups if each.id in streams
        }
        room = self.step_tokens - (round(self.step_tokens / 4) if is_contested else 0)
        chunks = super().step(guesses)
        served = {id for id, _ in chunks}
        passed_over = streams.keys() & {group.id for group in self.scheduler.running} - served
        self.steps_waited = Counter({id: self.steps_waited[id] + 1 for id in passed_over})
        if sum(streams.values()) <= room and not guesses:
            assert not passed_over
        assert all(steps < len(streams) for steps in self.steps_waited.values())
        return chunks

    def check_work(self):
        for id, client in self.clients.items():
            needed = sum(len(prompt) + client.new_tokens - 1 for prompt in client.prompts)
            assert self.num_computed[id] <= needed + self.num_lost[id]
        # A request is preempted only for a page that another has grown into, or for another's admission.
        growths = sum(len(each.prompts) * pages_for(LONGEST) for each in self.clients.values())
        assert max(self.num_preemptions.values(), default=0) <= growths

    def check_finishing(self):
        """A step gives some sequence its output, or else is at least half full."""
        steps_before = self.num_steps
        work_before = self.num_computed.total()
        clients = [self.clients[id] for id in self.live]
        outputs = sum(len(each.prompts) * (each.new_tokens - len(each.reply)) for each in clients)
        self.finish()
        work = self.num_computed.total() - work_before
        assert self.num_steps - steps_before <= outputs + math.ceil(work / max(1, self.step_tokens // 2))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    script=st.lists(actions, min_size=8, max_size=40),
    windows=st.sets(st.sampled_from([1, 16, 20, 33]), max_size=2),
    is_recurrent=st.booleans(),
    step_tokens=st.integers(1, 50),
    spare=st.integers(0, 6),
)
def test_any_traffic_reads_the_right_pages_in_bounded_steps_and_tokens(
    script, windows, is_recurrent, step_tokens, spare
):
    world = Audited(
        global_pages=pages_for(LONGEST) + spare,
        windows={window: window_pages(window, step_tokens) + spare for window in windows},
        state_slots=4 + spare if is_recurrent else None,
        step_tokens=step_tokens,
    )
    for action, argument in script:
        if action == "add":
            prompts = filter(None, (argument["prompt"], argument["negative"]))
            lengths = [len(prompt) + argument["new_tokens"] for prompt in prompts]
            if world.layout.holds(lengths, step_tokens):  # else it is refused
                world.add(**argument)
        elif action == "abort" and world.live:
            world.scheduler.remove(world.live[argument % len(world.live)])
        elif action == "step":
            world.step(argument)
    world.check_finishing()
    world.check_work()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(requests, min_size=1, max_size=8), st.integers(16, 50))
def test_with_room_for_all_no_token_is_computed_twice(given_requests, step_tokens):
    pages = 16 * pages_for(LONGEST)
    world = Audited(global_pages=pages, windows={20: pages}, step_tokens=step_tokens)
    for request in given_requests:
        world.add(**request)
        world.step()
    world.check_finishing()
    world.check_work()
    assert not world.num_preemptions
