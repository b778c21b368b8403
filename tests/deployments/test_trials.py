import os
import re

import pytest

from deployments.layouts import Layout
from deployments.trials import Trial, best_trial, layouts_to_try, run_trial
from gemma_engine.diagnosis.speed import Speeds
from gemma_engine.errors import ModelError
from gemma_engine.system.topology import Topology, read_topology, usable_cores
from gemma_engine.types import EngineOptions
from serve_app.cli import main


def test_the_layouts_that_are_tried_on_two_sockets():
    tried = layouts_to_try(Topology.even(128, 2), useful_threads=32, most_replicas=9)
    assert tried == [(1, 128), (2, 64), (4, 32), (8, 16)]
    assert layouts_to_try(Topology.even(128, 2), useful_threads=32, most_replicas=1) == [(1, 128)]


@pytest.mark.parametrize(("replicas", "threads"), [(3, 1), (2, 4)])
def test_more_threads_win_unless_they_lose_a_tenth(replicas, threads):
    narrow, wide = Speeds(128, 16, 2), Speeds(256, 32, 4)  # a request takes 12 s, or 6
    trials = [Trial(Layout(replicas, 1), 1, narrow, narrow), Trial(Layout(1, 4), 1, wide, wide)]
    assert trials[1].requests_per_second == pytest.approx(1 / 6)
    assert best_trial(trials).layout.threads == threads


def test_a_replica_that_fails_ends_the_trial_with_its_own_error():
    with pytest.raises(ModelError, match="nothing"):
        run_trial("random:nothing", EngineOptions(), Layout(2, 1))


@pytest.mark.skipif(usable_cores() < 2, reason="this CPU has one core")
def test_the_command_runs_each_layout_and_writes_its_report(tiny_model, tmp_path, capsys):
    model, report, before = tiny_model("qwen3"), tmp_path / "report.txt", os.sched_getaffinity(0)
    two_cores = {cpu for core in read_topology().cores[:2] for cpu in core.cpus}
    os.sched_setaffinity(0, two_cores)
    try:
        assert main(["bench", "--model", str(model), "--precision", "q8", "-o", str(report)]) == 0
    finally:
        os.sched_setaffinity(0, before)
    out = capsys.readouterr().out
    assert report.read_text() == out
    assert re.findall(r"^ +(\d+) +(\d+) +\d \|", out, re.MULTILINE) == [("1", "2"), ("2", "1")]
    assert re.search(r"Serve it with --replicas (2 --threads 1|1 --threads 2, which is the default)", out)
    assert str(model.parent) not in out
    assert main(["bench", "--model", str(model), "-o", str(report)]) != 0
