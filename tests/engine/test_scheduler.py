"""The scheduler and the page manager, driven by a make-believe model that checks every page it reads."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gemma_engine.cache.layout import PAGE_TOKENS, CacheLayout, pages_for, window_pages
from gemma_engine.cache.manager import CacheManager
from gemma_engine.cache.sequence import NO_PAGE, Sequence
from gemma_engine.scheduler import Scheduler


def next_token(tokens):
    return sum(tokens) % 3


class Simulation:
    """A cache slot holds the hash of the tokens up to it, as real keys and values depend on just those."""

    def __init__(self, global_pages=64, local_pages=64, window=0, step_tokens=32, max_batch=8):
        self.window, self.step_tokens = window, step_tokens
        layout = CacheLayout(global_pages * PAGE_TOKENS, window, global_pages, local_pages if window else 0)
        self.cache = CacheManager(layout, step_tokens, share_prefixes=True)
        self.scheduler = Scheduler(self.cache, max_batch, step_tokens)
        self.slots, self.ends, self.computed_tokens = ({}, {}), {}, 0

    def add(self, prompt, new_tokens, priority=0):
        sequence = Sequence(str(len(self.ends)), prompt, len(prompt) - 1, priority)
        self.ends[sequence] = len(prompt) + new_tokens
        self.scheduler.add(sequence)
        return sequence

    @property
    def live(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    def step(self):
        chunks = self.scheduler.schedule()
        assert chunks or not self.live
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.step_tokens
        for chunk in chunks:
            self.compute(chunk)
        for chunk in chunks:
            self.scheduler.complete(chunk)
            held = sum(page != NO_PAGE for page in chunk.sequence.pages.local)
            assert held <= window_pages(self.window, self.step_tokens)
            if len(chunk.sequence.tokens) >= self.ends[chunk.sequence]:
                self.scheduler.remove(chunk.sequence)
        return [(chunk.sequence.id, len(chunk.tokens)) for chunk in chunks]

    def compute(self, chunk):
        sequence, end = chunk.sequence, chunk.start + len(chunk.tokens)
        tokens = (*sequence.tokens[: chunk.start], *chunk.tokens)
        self.computed_tokens += len(chunk.tokens)
        firsts = [0, max(0, chunk.start - self.window + 1)] if self.window else [0]
        for slots, table, first in zip(self.slots, sequence.pages, firsts, strict=False):
            for position in range(first, end):
                slot = table[position // PAGE_TOKENS], position % PAGE_TOKENS
                assert slot[0] != NO_PAGE
                if position >= chunk.start:
                    slots[slot] = hash(tokens[: position + 1])
                assert slots[slot] == hash(tokens[: position + 1])
        for position in chunk.read_positions:
            if tuple(sequence.tokens) == tokens[: position + 1]:
                sequence.tokens.append(next_token(sequence.tokens))

    def finish(self):
        while self.live:
            self.step()
        assert all(pool.free == pool.size for pool in self.cache.pools)


prompts = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 40)), min_size=1, max_size=3).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)
actions = st.one_of(
    st.tuples(st.just("add"), st.tuples(prompts, st.integers(1, 30), st.integers(0, 2))),
    st.tuples(st.just("step"), st.lists(st.integers(0, 2), max_size=3)),
    st.tuples(st.just("abort"), st.integers(0, 7)),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(actions, min_size=8, max_size=40),
    st.sampled_from([0, 1, 16, 20, 33]),
    st.integers(1, 50),
    st.integers(0, 6),
)
def test_any_traffic_reads_the_right_pages_ends_and_frees_them(script, window, step_tokens, spare):
    world = Simulation(pages_for(160) + spare, window_pages(window, step_tokens) + spare, window, step_tokens)
    for action, argument in script:
        if action == "add":
            world.add(*argument)
        elif action == "abort" and world.live:
            world.scheduler.remove(world.live[argument % len(world.live)])
        elif action == "step":
            for sequence in world.scheduler.running:
                sequence.drafts = argument if sequence.computed == len(sequence.tokens) - 1 else []
            world.step()
    world.finish()


def test_a_long_prompt_is_chunked_beside_a_decoding_sequence():
    world = Simulation()
    world.add([1] * 4, 10)
    assert world.step() == [("0", 4)]
    world.add([2] * 70, 2)
    assert [world.step() for _ in range(4)] == [[("0", 1), ("1", count)] for count in (31, 31, 8, 1)]


def test_very_long_work_leaves_half_of_each_step_to_a_short_request_behind_it():
    world = Simulation()
    world.add([1] * 400, 1)
    world.add([2] * 400, 1, priority=1)
    assert world.step() == [("0", 32)]
    world.add([3] * 20, 1)
    assert [world.step() for _ in range(3)] == [
        [("0", 16), ("2", 16)],
        [("0", 16), ("2", 4), ("1", 12)],
        [("0", 32)],
    ]


def test_each_layer_that_is_watched_costs_a_token():
    world = Simulation()
    watched = world.add([1] * 30, 1)
    watched.watch((0, 1, 2), 20)
    watched.read_from = 0  # as for prompt logprobs
    assert [world.step(), world.step()] == [[("0", 23)], [("0", 7)]]


def test_an_urgent_prompt_overtakes_bulk_prompts_that_run_or_wait():
    world = Simulation()
    for token in range(3):
        world.add([token] * 100, 1, priority=2)
    world.step()
    world.add([9] * 10, 2, priority=1)
    assert [world.step(), world.step()] == [[("3", 10), ("0", 22)], [("3", 1), ("0", 31)]]


def test_no_more_than_max_batch_run():
    world = Simulation(max_batch=2)
    for token in range(3):
        world.add([token], 1)
    assert [world.step(), world.step()] == [[("0", 1), ("1", 1)], [("2", 1)]]


def test_the_youngest_is_preempted():
    world = Simulation(global_pages=2)
    world.add([1] * 16, 5)
    young = world.add([2] * 15, 5)
    world.step()
    assert world.step() == [("0", 1)]
    assert list(world.scheduler.waiting) == [young]
    world.finish()
    assert len(young.tokens) == 20


def test_prompts_that_arrive_together_compute_their_prefix_once():
    world = Simulation(window=20)
    sequences = [world.add([7] * 96 + [token] * 4, 1) for token in range(4)]
    world.finish()
    assert world.computed_tokens == 96 + 4 * 4
    assert [sequence.cached_tokens for sequence in sequences] == [0, 96, 96, 96]


def test_followers_take_over_from_an_aborted_leader():
    world = Simulation(window=20)
    leader, *_ = [world.add([7] * 96 + [token] * 4, 1) for token in range(3)]
    world.step()
    world.scheduler.remove(leader)
    world.finish()
    assert world.computed_tokens == 96 + 2 * 4


def test_a_hit_needs_only_the_last_window_of_local_pages():
    world = Simulation(window=20, local_pages=5)
    world.add([7] * 161, 1)
    world.finish()
    again, shorter = world.add([7] * 161, 1), world.add([7] * 49, 1)
    world.finish()
    assert (again.cached_tokens, shorter.cached_tokens) == (160, 0)
