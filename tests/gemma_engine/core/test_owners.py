"""The owners of requests take turns in an engine."""

import threading

import pytest

from gemma_engine.core.preparation import Preparer
from gemma_engine.core.sequence import Surcharge
from gemma_engine.core.turns import Turns
from gemma_engine.types import Request
from tests.gemma_engine.core.simulation import Simulation


def steps_to_first_token(world, id):
    started = world.num_steps
    while not world.clients[id].reply:
        world.step()
    return world.num_steps - started


def test_an_idle_owner_saves_up_no_turns():
    turns = Turns()
    for _ in range(100):
        turns.charge("busy", 10)
    order = []
    for _ in range(6):
        order.append(min(("busy", "idle"), key=turns.had))
        turns.charge(order[-1], 10)
    assert order == ["idle", "busy", "idle", "busy", "idle", "busy"]


def test_a_short_prompt_is_read_in_the_next_step_however_many_another_owner_has():
    world = Simulation(global_pages=1024, max_batch=64)
    for number in range(60):
        world.add([number] * 100, 1, owner="busy")
    for _ in range(3):
        world.step()
        assert steps_to_first_token(world, world.add([99] * 10, 1, owner="calm")) == 1
    world.finish()


def test_owners_get_equal_work_whatever_the_number_and_length_of_their_prompts():
    world = Simulation(global_pages=1024, max_batch=64)
    many = [world.add([number] * 64, 1, owner="many") for number in range(40)]
    long = world.add([99] * 2000, 1, owner="long")
    for _ in range(20):
        world.step()
    assert sum(world.num_computed[id] for id in many) == world.num_computed[long] == 320


@pytest.mark.parametrize("limits", [{"max_batch": 4}, {"global_pages": 16}], ids=["places", "pages"])
def test_an_owner_who_holds_everything_makes_way(limits):
    world = Simulation(step_tokens=256, **limits)
    streams = [world.add([number] * 49, 15, owner="busy") for number in range(6)]
    world.step()
    assert steps_to_first_token(world, world.add([9] * 20, 1, owner="calm")) == 1
    assert world.scheduler.preemptions == 1
    world.finish()
    assert all(len(world.clients[id].reply) == 15 for id in streams)


def test_two_owners_whose_prompts_do_not_fit_together_do_not_preempt_each_other_by_turns():
    world = Simulation(global_pages=16)
    for owner in (1, 2):
        world.add([owner] * 200, 20, owner=str(owner))
    world.finish()
    assert world.scheduler.preemptions <= 2


def test_costly_streams_leave_room_for_the_prompt_of_another_owner():
    world = Simulation()
    for number in range(4):
        world.add([number], 100, owner="busy", surcharge=Surcharge(per_position=7))
    world.step()
    assert steps_to_first_token(world, world.add([9] * 8, 1, owner="calm")) == 1


def test_a_grammar_does_not_wait_for_all_those_of_another_owner():
    may_go = threading.Event()
    made = []

    def make_reply(request):
        made.append(request.id)
        may_go.wait(30)

    preparer = Preparer(make_reply)
    for number in range(20):
        preparer.start(Request(str(number), (2,), 1, grammar="start: /a/", owner="busy"))
    preparer.start(Request("calm", (2,), 1, grammar="start: /a/", owner="calm"))
    preparer.cancel("19")
    may_go.set()
    while preparer.pending:
        preparer.take_ready(is_idle=True)
    assert made.index("calm") <= 3
    assert len(made) == 20
