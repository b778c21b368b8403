"""The order in which the scheduler serves requests, and what the cache keeps for them."""

import pytest

from gemma_engine.core.budget import STEP_WORK, Pacer
from gemma_engine.core.sequence import Surcharge
from gemma_engine.types import LayerSpec, ModelConfig, Rope
from tests.gemma_engine.core.simulation import Simulation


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


def test_a_turn_that_is_nearly_all_cached_does_not_wait_for_a_long_cold_prompt():
    world = Simulation(global_pages=1024, step_tokens=256)
    world.add([7] * 4000, 1)
    world.finish()
    world.add([8] * 3000, 1)
    world.step()
    world.add([7] * 4000 + [9] * 50, 1)
    assert world.step() == [("1", 128), ("2", 50)]


def test_a_follower_costs_its_leader_nothing_and_starts_once_their_prefix_is_computed():
    world = Simulation(global_pages=256)
    world.add([7] * 320 + [8] * 640, 1)
    world.add([7] * 320 + [9] * 4, 1)
    assert [world.step() for _ in range(11)] == [[("0", 32)]] * 10 + [[("0", 16), ("1", 4)]]


def test_a_surcharge_counts_against_the_budget():
    world = Simulation()
    world.add([1] * 30, 1, output_from=0, surcharge=Surcharge(per_output=3, outputs_from=20))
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
    world.run(plan)
    world.finish()
    assert [table.tolist() for table in plan[0].page_tables] == [list(range(7)), [0, 1]]


def test_a_chunk_names_only_the_blocks_that_it_reaches():
    """The runner passes over a step's rows for each, and a long chat has hundreds of pictures."""
    world = Simulation()
    world.add([1] * 100, 1, blocks=tuple(range(start, start + 8) for start in (4, 40, 50, 80)))
    world.step()
    (chunk,) = world.scheduler.schedule()
    assert chunk.blocks == (range(40, 48), range(50, 58))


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
    assert [group.id for group in world.scheduler.waiting] == [young]
    world.finish()
    assert len(world.clients[young].reply) == 5


def test_prompts_that_arrive_together_compute_their_prefix_once():
    world = Simulation(windows={20: 64})
    sequences = [world.add([7] * 96 + [token] * 4, 1) for token in range(4)]
    world.finish()
    assert world.num_computed.total() == 96 + 4 * 4
    assert [world.cached_tokens(id) for id in sequences] == [0, 96, 96, 96]


def test_followers_take_over_from_an_aborted_leader():
    world = Simulation(windows={20: 64})
    leader, *_ = [world.add([7] * 96 + [token] * 4, 1) for token in range(3)]
    world.step()
    world.scheduler.remove(leader)
    world.finish()
    assert world.num_computed.total() == 96 + 2 * 4


def test_a_hit_needs_only_the_last_window_of_local_pages():
    world = Simulation(windows={20: 5})
    world.add([7] * 161, 1)
    world.finish()
    again, shorter = world.add([7] * 161, 1), world.add([7] * 49, 1)
    world.finish()
    assert (world.cached_tokens(again), world.cached_tokens(shorter)) == (160, 0)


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
    assert [len(world.clients[id].reply) for id in flex] == [12, 12]


def test_an_ordinary_prompt_never_waits_for_flex_to_compute_its_prefix():
    world = Simulation()
    world.add([7] * 100, 1, flex=True)
    world.step()
    world.add([7] * 100, 1)
    assert world.step() == [("1", 32)]


def test_a_group_keeps_up_with_a_plain_stream_while_prompts_fill_every_place():
    world = Simulation(global_pages=1024, step_tokens=256, max_batch=64)
    plain = world.add([1] * 4, 300)
    guided = world.add([2] * 252, 300, negative=[3] * 9)  # so that its two prompts end in different steps
    for _ in range(200):
        while len(world.live) < 72:
            world.add([len(world.clients)] * 40, 2)
        world.step()
    assert (len(world.clients[plain].reply), len(world.clients[guided].reply)) == (200, 199)


def test_a_group_is_admitted_and_preempted_whole():
    world = Simulation(global_pages=3)
    world.add([1] * 15, 9)
    world.add([2] * 4, 9, negative=[3] * 4)
    world.add([4] * 4, 1, negative=[5] * 4)
    assert world.step() == [("0", 15), ("1", 4), ("1", 4)]
    assert world.step() == [("0", 1), ("1", 1), ("1", 1)]
    assert world.step() == [("0", 1)]  # which needs a second page
    assert (world.cache.free_pages, world.live) == (1, ["0", "1", "2"])
    world.finish()


def test_the_shorter_prompt_of_a_group_waits_for_the_longer_and_is_not_computed_again():
    world = Simulation(max_batch=1)
    world.add([1] * 4, 2, negative=[2] * 50)
    assert [world.step() for _ in range(3)] == [[("0", 4), ("0", 28)], [("0", 22)], [("0", 1), ("0", 1)]]


def test_a_group_computes_its_own_common_prefix_once():
    world = Simulation(windows={20: 64})
    world.add([7] * 320 + [1] * 32, 1, negative=[7] * 320 + [2] * 4)
    world.finish()
    assert world.num_computed.total() == 320 + 32 + 4


def test_streams_that_do_not_fit_in_one_step_take_turns():
    world = Simulation(step_tokens=4)
    world.add([1], 9, negative=[2])
    world.add([3], 9, surcharge=Surcharge(per_position=9))
    world.step()
    world.scheduler._step_tokens = 2
    assert [{id for id, _ in world.step()} for _ in range(4)] == [{"0"}, {"1"}, {"0"}, {"1"}]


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
    assert [world.cached_tokens(id) for id in again] == [64, 128, 3136]


def test_many_short_prompts_leave_a_long_chat_its_last_window():
    world = Simulation(global_pages=512, windows={20: 40})
    world.add([7] * 801, 1)
    for token in range(30):
        world.finish()
        world.add([10 + token] * 49, 1)
    next_turn = world.add([7] * 820, 1)
    world.finish()
    assert world.cached_tokens(next_turn) == 800


def test_a_place_where_long_prompts_have_parted_is_kept():
    world = Simulation(global_pages=512, windows={20: 40})
    for token in range(3):
        last = world.add([7] * 800 + [token] * 1600, 1)
        world.finish()
    assert world.cached_tokens(last) == 800


@pytest.mark.parametrize("waits_for", ["pages", "a prefix"])
def test_a_waiting_prompt_does_not_walk_its_prefix_at_every_step(waits_for, monkeypatch):
    world = Simulation(global_pages=64)
    world.add([7] * 321, 1)
    world.finish()
    world.add(*(([8] * 641, 14) if waits_for == "pages" else ([7] * 1000, 1)))
    world.add([7] * 1000, 1)
    while len(world.scheduler.running) != 1 or world.scheduler.running[0].sequences[0].computed < 641:
        world.step()
    world.step()
    lookups = []
    monkeypatch.setattr("gemma_engine.cache.allocator.PageAllocator.find", lambda *key: lookups.append(key))
    for _ in range(8):
        world.step()
    assert world.scheduler.waiting and not lookups
