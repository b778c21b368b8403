"""What would limit a step on many cores, counted; and the same bits on machines that are only pretended."""

import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, takewhile

import numpy as np
import pytest

from gemma_engine import Engine
from gemma_engine.core.loaded_model import load_model
from gemma_engine.kernels.pool import arrange_threads, take_profile
from gemma_engine.loading import open_checkpoint
from gemma_engine.sampling.constraint import Constraint
from gemma_engine.system.topology import Topology
from gemma_engine.types import EngineOptions, Request, Seat
from tests.gemma_engine.core.test_determinism import REQUESTS
from tests.gemma_engine.loading.writers import add_preset
from tests.gemma_engine.running import answer, run

FAMILIES = ["llama3", "qwen2.5", "qwen3", "hybrid", "gemma-27b-like", "gemma-e2b-like", "gemma-26b-like"]


def on_machine(model, cores, nodes, **options):
    return Engine(load_model(str(model), EngineOptions(**options), Topology.even(cores, nodes)))


@pytest.fixture
def model_of(request, tiny_model):
    fixtures = {"k-quants": "k_quant_model", "hybrid": "hybrid_model"}
    return lambda name: request.getfixturevalue(fixtures[name]) if name in fixtures else tiny_model(name)


@pytest.mark.parametrize("name", ["gemma-26b-like", "gemma-e2b-like", "k-quants"])
def test_the_same_bits_on_any_threads_and_nodes(model_of, name):
    requests = [replace(request, max_tokens=4) for request in REQUESTS[:5]]
    results = []
    for cores, nodes in [(1, 1), (2, 2), (7, 4), (36, 6), (128, 2)]:
        engine = on_machine(model_of(name), cores, nodes, max_batch=8, introspection=False)
        results.append((engine.card.fingerprint, [answer(reply) for reply in run(engine, *requests)]))
    assert results == results[:1] * len(results)


def test_an_engine_that_loads_with_other_threads_changes_no_reply_under_way(model_of):
    engine = Engine.load(model_of("gemma-26b-like"), threads=1, prefix_cache=False)
    expected = [answer(reply) for reply in run(engine, *REQUESTS)]
    with ThreadPoolExecutor(1) as thread:
        replies = thread.submit(run, engine, *REQUESTS)
        for threads in takewhile(lambda _: not replies.done(), cycle([3, 1, 4])):
            arrange_threads(engine.card.kernels, [Seat(node // 2) for node in range(threads)])
    assert [answer(reply) for reply in replies.result()] == expected


@pytest.mark.parametrize("cache_gib", ["0", "1"])
def test_weights_that_are_copied_to_nodes_are_whole_and_their_own(model_of, monkeypatch, cache_gib):
    monkeypatch.setenv("GEMMA_SERVE_WEIGHT_CACHE_GIB", cache_gib)
    plain, spread = (on_machine(model_of("gemma-26b-like"), 6, nodes)._model.weights for nodes in (1, 3))
    np.testing.assert_equal(spread.arrays, plain.arrays)
    spread.buffer.base.obj[:1] = b"x"  # which a mapping of the cache's file would refuse


@pytest.mark.parametrize(("name", "most"), [("gemma-12b-like", 9), ("gemma-26b-like", 16)])
def test_the_jobs_of_a_layer(tiny_model, monkeypatch, name, most):
    config = open_checkpoint(str(tiny_model(name))).config

    def jobs(repeats):
        """Of a prompt, of its stream, and of a step with both."""
        add_preset(monkeypatch, "deep", replace(config, layers=config.layers * repeats))
        engine = Engine.load("random:deep", speculation=False, token_gap_ms=10**6)
        counts = []
        for prompt in ((7,) * 256, (), (9,) * 100):
            if prompt:
                engine.add(Request(str(len(counts)), prompt, 9, ignore_eos=True))
            counts.append(len(take_profile(engine.card.kernels, 128, engine.step).jobs))
        return np.array(counts)

    assert list((jobs(2) - jobs(1)) / len(config.layers)) == [most] * 3


@pytest.mark.parametrize("name", FAMILIES)
def test_xla_itself_passes_over_no_rows(model_of, name):
    engine = Engine.load(model_of(name), step_tokens=48, max_batch=2)
    for program in engine._model.runner.programs.by_bucket.values():
        made = re.findall(r"= f32\[([\d,]+)\]\S* ([\w-]+)\(", program.as_text())
        large = {op for shape, op in made if math.prod(map(int, shape.split(","))) >= 16 * 16}
        assert "custom-call" in large
        assert large <= {"custom-call", "parameter", "get-tuple-element", "constant", "bitcast"}


def test_a_grammars_next_mask_is_made_while_the_model_runs(tiny_model, monkeypatch):
    engine = Engine.load(tiny_model("gemma-27b-like"), max_batch=2)
    engine.add(Request("a", (7, 8), 5, grammar="start: /[a-z]{9}/"))
    model_runs, run_model, next_mask = threading.Event(), engine._run, Constraint._next_mask
    while not engine.step():
        pass
    overlapped = []

    def late_mask(constraint, tokens):
        overlapped.append(model_runs.wait(10))
        return next_mask(constraint, tokens)

    monkeypatch.setattr(Constraint, "_next_mask", late_mask)
    engine.step()  # which would wait for ever, if it made the mask itself
    assert overlapped == []
    monkeypatch.setattr(engine, "_run", lambda plan: (model_runs.set(), run_model(plan))[1])
    assert engine.step()[0].tokens
    assert overlapped[0]
