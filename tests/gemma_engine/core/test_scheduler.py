"""The scheduler and the page manager, driven by a make-believe model that checks every page it reads."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemma_engine.cache.groups import NO_PAGE
from gemma_engine.cache.layout import CacheLayout, GroupLayout, pages_for
from gemma_engine.cache.manager import CacheManager
from gemma_engine.core.budget import STEP_WORK, Pacer
from gemma_engine.core.scheduler import Scheduler
from gemma_engine.core.sequence import Sequence, Surcharge
from gemma_engine.kernels.layout import PAGE_TOKENS
from gemma_engine.types import CacheSpec, EngineOptions, LayerSpec, ModelConfig, Rope, SequenceId


def next_token(tokens):
    return sum(tokens) % 3


def window_pages(window, step_tokens):
    return pages_for(window - 1 + step_tokens) + 1


class Simulation:
    """A cache slot holds the hash of the tokens up to it, as real keys and values depend on just those."""

    def __init__(self, global_pages=64, windows=None, step_tokens=32, max_batch=8, pacer=None):
        """`windows` gives the pages of a further cache group for each window."""
        self.step_tokens = step_tokens
        sizes = {0: global_pages} | (windows or {})
        self.groups = [GroupLayout(CacheSpec(1, 32, window), 1, pages) for window, pages in sizes.items()]
        self.cache = CacheManager(
            CacheLayout(global_pages * PAGE_TOKENS, tuple(self.groups)),
            EngineOptions(step_tokens=step_tokens),
        )
        self.scheduler = Scheduler(self.cache, max_batch, step_tokens, pacer)
        self.slots, self.computed_tokens = [{} for _ in sizes], 0
        self.tokens, self.ends, self.cached_tokens = {}, {}, {}

    def add(self, prompt, new_tokens, priority=0, flex=False, **fields):
        id = SequenceId(str(len(self.ends)))
        self.tokens[id], self.ends[id] = list(prompt), len(prompt) + new_tokens
        self.scheduler.add(
            Sequence(id, prompt, **{"output_from": len(prompt) - 1, "priority": priority} | fields, flex=flex)
        )
        return id

    @property
    def live(self):
        return [sequence.id for sequence in (*self.scheduler.running, *self.scheduler.waiting)]

    def step(self, guesses=()):
        streams = [each for each in self.scheduler.running if each.is_decoding]
        guesses = guesses[: self.step_tokens // max(1, len(streams)) - 1]  # as the engine shares spare rows
        plan = self.scheduler.schedule({each.id: guesses for each in streams})
        ordinary = {each.id for each in streams if each in self.scheduler.running and not each.flex}
        assert ordinary <= {chunk.sequence for chunk in plan}
        assert plan or not self.live
        assert sum(len(chunk.tokens) for chunk in plan) <= self.step_tokens
        self.scheduler.update(plan, {chunk.sequence: self.compute(chunk) for chunk in plan})
        for chunk in plan:
            if len(self.tokens[chunk.sequence]) >= self.ends[chunk.sequence]:
                self.scheduler.remove(chunk.sequence)
        return [(chunk.sequence.request, len(chunk.tokens)) for chunk in plan]

    def compute(self, chunk):
        """Gives the new tokens."""
        known = self.tokens[chunk.sequence]
        before, tokens = len(known), (*known[: chunk.start], *chunk.tokens)
        self.computed_tokens += len(chunk.tokens)
        self.cached_tokens.setdefault(chunk.sequence, chunk.start)
        for slots, table, group in zip(self.slots, chunk.page_tables, self.groups, strict=True):
            window = group.spec.window
            if window:
                assert sum(page != NO_PAGE for page in table) <= window_pages(window, self.step_tokens)
            for position in range(max(0, chunk.start - window + 1) if window else 0, chunk.end):
                slot = table[position // PAGE_TOKENS], position % PAGE_TOKENS
                assert slot[0] != NO_PAGE
                if position >= chunk.start:
                    slots[slot] = hash(tokens[: position + 1])
                assert slots[slot] == hash(tokens[: position + 1])
        for position in chunk.outputs:
            if tuple(known) == tokens[: position + 1]:
                known.append(next_token(known))
        return known[before:]

    def finish(self):
        while self.live:
            self.step()
        assert self.cache.free_pages == self.cache.pages


prompts = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 40)), min_size=1, max_size=3).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)
actions = st.one_of(
    st.tuples(st.just("add"), st.tuples(prompts, st.integers(1, 30), st.integers(0, 2), st.booleans())),
    st.tuples(st.just("step"), st.lists(st.integers(0, 2), max_size=3)),
    st.tuples(st.just("abort"), st.integers(0, 7)),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(actions, min_size=8, max_size=40),
    st.sets(st.sampled_from([1, 16, 20, 33]), max_size=2),
    st.integers(1, 50),
    st.integers(0, 6),
)
def test_any_traffic_reads_the_right_pages_ends_and_frees_them(script, windows, step_tokens, spare):
    world = Simulation(
        pages_for(160) + spare, {w: window_pages(w, step_tokens) + spare for w in windows}, step_tokens
    )
    for action, argument in script:
        if action == "add":
            world.add(*argument)
        elif action == "abort" and world.live:
            world.scheduler.remove(world.live[argument % len(world.live)])
        elif action == "step":
            world.step(argument)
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


def test_a_surcharge_counts_against_the_budget():
    world = Simulation()
    world.add([1] * 30, 1, output_from=0, surcharge=Surcharge(start=20, tokens=3))
    assert [world.step(), world.step()] == [[("0", 23)], [("0", 7)]]


def test_an_urgent_prompt_overtakes_bulk_prompts_that_run_or_wait():
    world = Simulation()
    for token in range(3):
        world.add([token] * 100, 1, priority=2)
    world.step()
    world.add([9] * 10, 2, priority=1)
    assert [world.step(), world.step()] == [[("3", 10), ("0", 22)], [("3", 1), ("0", 31)]]


def test_a_plan_stays_as_it_was_made():
    world = Simulation(windows={20: 64})
    world.add([1] * 100, 1)
    plan = world.scheduler.schedule()
    world.scheduler.update(plan, {plan[0].sequence: world.compute(plan[0])})
    world.finish()
    assert [table.tolist() for table in plan[0].page_tables] == [list(range(7)), [0, 1]]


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
    assert [sequence.id for sequence in world.scheduler.waiting] == [young]
    world.finish()
    assert len(world.tokens[young]) == 20


def test_prompts_that_arrive_together_compute_their_prefix_once():
    world = Simulation(windows={20: 64})
    sequences = [world.add([7] * 96 + [token] * 4, 1) for token in range(4)]
    world.finish()
    assert world.computed_tokens == 96 + 4 * 4
    assert [world.cached_tokens[id] for id in sequences] == [0, 96, 96, 96]


def test_followers_take_over_from_an_aborted_leader():
    world = Simulation(windows={20: 64})
    leader, *_ = [world.add([7] * 96 + [token] * 4, 1) for token in range(3)]
    world.step()
    world.scheduler.remove(leader)
    world.finish()
    assert world.computed_tokens == 96 + 2 * 4


def test_a_hit_needs_only_the_last_window_of_local_pages():
    world = Simulation(windows={20: 5})
    world.add([7] * 161, 1)
    world.finish()
    again, shorter = world.add([7] * 161, 1), world.add([7] * 49, 1)
    world.finish()
    assert (world.cached_tokens[again], world.cached_tokens[shorter]) == (160, 0)


@pytest.mark.parametrize("rank", [{"priority": 2}, {"flex": True}])
def test_a_stream_of_any_rank_advances_while_a_long_prompt_is_read(rank):
    world = Simulation()
    world.add([1] * 4, 20, **rank)
    world.step()
    world.add([2] * 400, 1, priority=1)
    assert [world.step() for _ in range(12)] == [[("0", 1), ("1", 31)]] * 12


def test_a_second_choice_starts_while_a_long_prompt_is_read():
    world = Simulation()
    world.add([2] * 400, 1, priority=1)
    world.add([1] * 4, 20, priority=2)
    assert [world.step(), world.step()] == [[("0", 16), ("1", 4)], [("1", 1), ("0", 31)]]


def test_flex_streams_leave_most_of_a_step_to_an_ordinary_prompt():
    world = Simulation(step_tokens=8, max_batch=9)
    for token in range(8):
        world.add([token], 20, flex=True)
    world.step()
    world.add([9] * 30, 1)
    assert world.step() == [("0", 1), ("1", 1), ("8", 6)]


@pytest.mark.parametrize("limit", [{"global_pages": 8}, {"max_batch": 2}])
def test_flex_gives_up_its_pages_or_its_place_and_then_goes_on(limit):
    world = Simulation(step_tokens=128, **limit)
    flex = [world.add([token] * 49, 12, flex=True) for token in range(2)]
    world.step()
    world.add([9] * 20, 1)
    assert world.step() == [("0", 1), ("2", 20)]
    world.finish()
    assert [len(world.tokens[id]) for id in flex] == [61, 61]


def test_an_ordinary_prompt_never_waits_for_flex_to_compute_its_prefix():
    world = Simulation()
    world.add([7] * 100, 1, flex=True)
    world.step()
    world.add([7] * 100, 1)
    assert world.step() == [("1", 32)]


def paced_world(gap_s):
    """A token takes 40,960 multiply-adds, and 128 that count double for each key: 1 + position / 160."""
    layer = LayerSpec(heads=2, kv_heads=2, head_dim=32, ffn_width=128, query_scale=1, rope=Rope(1e4))
    pacer = Pacer(ModelConfig("any", 3, 64, 4096, (layer,)), gap_s)
    pacer.learn(100 - STEP_WORK, 0.1)  # a millisecond for each token
    return Simulation(global_pages=128, step_tokens=256, pacer=pacer)


def test_beside_a_stream_a_prompt_gets_fewer_tokens_the_longer_its_context():
    world = paced_world(gap_s=0.109)
    world.add([1], 99)
    world.step()
    world.add([2] * 1000, 1)
    # Of 109 ms, the step takes 8 and the stream 1. The next chunks are 100 / (1 + 100 / 160), and so on.
    assert [world.step()[1][1] for _ in range(4)] == [100, 62, 50, 43]


@pytest.mark.parametrize(("flex", "tokens"), [(False, 16), (True, 255)])
def test_an_impossible_pace_still_lets_prompts_through_and_flex_sets_none(flex, tokens):
    world = paced_world(gap_s=0.001)
    world.add([1], 99, flex=flex)
    world.step()
    world.add([2] * 1000, 1)
    assert world.step() == [("0", 1), ("1", tokens)]


def test_a_long_prompt_leaves_the_prefixes_of_others_and_both_its_own_ends():
    world = Simulation(global_pages=256, windows={20: 40})
    chat, long = [7] * 65, [8] * 3201
    for prompt in (chat, long):
        world.add(prompt, 1)
        world.finish()
    again = [world.add(prompt, 1) for prompt in (chat, long[:129], long[:3137])]
    world.finish()
    assert [world.cached_tokens[id] for id in again] == [64, 128, 3136]


def test_a_place_where_long_prompts_have_parted_is_kept():
    world = Simulation(global_pages=512, windows={20: 40})
    for token in range(3):
        last = world.add([7] * 800 + [token] * 1600, 1)
        world.finish()
    assert world.cached_tokens[last] == 800


@pytest.mark.parametrize("waits_for", ["pages", "a prefix"])
def test_a_waiting_prompt_does_not_walk_its_prefix_at_every_step(waits_for, monkeypatch):
    world = Simulation(global_pages=64)
    world.add([7] * 321, 1)
    world.finish()
    world.add(*(([8] * 641, 14) if waits_for == "pages" else ([7] * 1000, 1)))
    world.add([7] * 1000, 1)
    while len(world.scheduler.running) != 1 or world.scheduler.running[0].computed < 641:
        world.step()
    world.step()
    lookups = []
    monkeypatch.setattr("gemma_engine.cache.allocator.PageAllocator.find", lambda *key: lookups.append(key))
    for _ in range(8):
        world.step()
    assert world.scheduler.waiting and not lookups
