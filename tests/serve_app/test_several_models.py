"""Several models on one command line, how they divide a machine, and what a reload keeps."""

import shlex

import pytest

from deployments.settings import Settings
from deployments.sizing import left_for_replicas
from gemma_engine.errors import ModelError
from gemma_engine.system.topology import Topology
from serve_app.cli import main, preflight
from serve_app.cli.console import UsageError
from serve_app.cli.preparation import Memory, prepare, prepare_again
from tests.serve_app.test_cli import settings_of

GIB = 2**30


def test_a_models_own_flags_follow_it_and_the_others_hold_for_all():
    flags = "--name x --model 1b --adapter l=/l --threads 2 --model 4b --draft-model 270m --precision q8"
    first, second = settings_of(*flags.split()).models
    assert (first.served_name, first.adapters, first.draft_model) == ("x", {"l": "/l"}, None)
    assert (second.served_name, second.adapters, second.draft_model) == ("gemma-3-4b-it", {}, "270m")
    assert {(each.threads, each.precision) for each in (first, second)} == {(2, "q8")}
    assert settings_of("1b", "4b", "--on-demand") == settings_of("--model=1b", "--model=4b", "--on-demand")
    assert settings_of("1b", "--model", "4b") == settings_of("1b", "4b")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("1b 4b --name x", "which model is --name for"),
        ("1b --model 4b --adapter a=/a", "which model is --adapter for"),
        ("--model 1b --precision q8 --model 4b --precision q4", "--precision holds for every model"),
        ("1b 1b", "2 models are called"),
    ],
)
def test_what_could_mean_two_things_is_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        settings_of(*flags.split())


def planned(tmp_path, flags):
    config = tmp_path / f"{len(list(tmp_path.iterdir()))}.yaml"
    assert main(shlex.split(f"plan {flags} -o {config}")) == 0
    return settings_of("--config", config).models


def test_plan_divides_the_cores_and_writes_every_model(tmp_path, capsys):
    models = planned(tmp_path, "27b 4b --precision q8 --ram 512GiB --cores 128 --numa-nodes 4")
    assert [(each.model, each.replicas, each.threads) for each in models] == [("27b", 2, 32), ("4b", 4, 16)]
    assert capsys.readouterr().out.count(" on 1 x (512 GiB") == 2


def test_models_that_do_not_fit_together_are_refused_unless_they_take_turns(tmp_path, capsys):
    flags = "27b 12b gemma-4-31b --precision q8 --ram 64GiB --cores 32"
    assert main(shlex.split(f"plan {flags}")) == 1
    assert "--on-demand" in capsys.readouterr().err
    models = planned(tmp_path, f"{flags} --on-demand --idle-s 60")
    assert {(each.on_demand, each.idle_s, each.replicas) for each in models} == {(True, 60, 1)}
    assert models[0].max_context == 131_072


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(preflight, "read_topology", lambda: Topology.even(16, 1))
    return lambda gib, *models: prepare(Settings(models=models), Memory(gib * GIB, GIB), fills_machine=False)


def random(size, **fields):
    return {"model": f"random:{size}", "precision": "q8", "threads": 4} | fields


@pytest.mark.parametrize("gib", [28, 32, 64, 200])
def test_no_model_takes_the_memory_that_another_needs_whichever_comes_first(start, gib):
    models = random("12b"), random("4b")
    plans = [list(start(gib, *order).plans.values()) for order in (models, models[::-1])]
    assert [plan.model for plan in plans[0]] == [plan.model for plan in plans[1][::-1]]
    assert sum(plan.memory.total_bytes for plan in plans[0]) <= left_for_replicas(gib * GIB)
    assert all(plan.memory.context > 4096 for plan in plans[0])
    assert (plans[0][0].memory.context == 131_072) == (gib > 32)


def test_a_model_that_had_the_whole_machine_for_earlier_prompts_makes_room_and_gets_it_back(start):
    alone = Settings(models=[random("4b", threads=16)])
    running = start(100, *alone.models)
    [before] = running.settings.models
    assert prepare_again(alone, running).settings.models == [before]
    both = prepare_again(Settings(models=[*alone.models, random("27b")]), running)
    kept, new = both.plans.values()
    assert kept.model.model_copy(update={"memory_cap": None}) == before
    assert (
        kept.memory.total_bytes
        < kept.model.memory_cap
        <= left_for_replicas(100 * GIB) - new.memory.total_bytes
    )
    assert prepare_again(alone, both).settings.models == [before]


def test_a_reload_leaves_running_models_their_plans_and_gives_a_new_one_the_rest(start):
    running = start(24, random("4b"))
    [before] = running.settings.models
    kept, new = prepare_again(Settings(models=[random("4b"), random("1b")]), running).settings.models
    assert (kept, new.max_context) == (before, 32_768)
    with pytest.raises(ModelError, match=r"Too little memory.*keeps its cache"):
        prepare_again(Settings(models=[random("4b"), random("12b")]), running)
    with pytest.raises(ModelError, match="Too little memory"):
        prepare_again(Settings(models=[random("4b", replicas=8)]), running)
