import re
import subprocess
import sys
from dataclasses import replace

import jax
import pytest

from gemma_engine import Engine, ModelError, RequestError
from gemma_engine.core import loaded_model
from gemma_engine.types import Request
from tests.gemma_engine.running import GREEDY, drain, run


@pytest.fixture(scope="module")
def engine(tiny_model):
    return Engine.load(tiny_model("gemma-27b-like"), precision="q8", step_tokens=40)


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "message"),
    [
        ((), 1, "no tokens"),
        ((2, 512), 1, "512 is outside"),
        ((-1,), 1, "-1 is outside"),
        ((2,) * 1020, 5, "1024.*1025"),
    ],
)
def test_a_bad_request_is_refused_and_the_others_go_on(engine, prompt, max_tokens, message):
    engine.add(Request("good", (2, 3), 3, ignore_eos=True))
    with pytest.raises(RequestError, match=message):
        engine.add(Request("bad", prompt, max_tokens))
    assert {id: len(reply.tokens) for id, reply in drain(engine).items()} == {"good": 3}


def test_an_unforeseen_fault_in_preparing_a_request_ends_only_that_request(engine, monkeypatch, caplog):
    def fail(request, model):
        raise ValueError(f"cannot read {request.prompt}")

    engine.add(Request("good", (2, 3), 3, ignore_eos=True))
    monkeypatch.setattr("gemma_engine.core.engine.make_reply", fail)
    with pytest.raises(RequestError, match="could not be prepared"):
        engine.add(Request("plain", (2, 77), 3))
    engine.add(Request("on a thread", (2, 77), 3, grammar="start: /a/"))

    endings = {id: reply.finish_reason for id, reply in drain(engine).items()}
    assert endings == {"good": "length", "on a thread": "error"}
    assert caplog.text.count(": ValueError") == 2
    assert "(2, 77)" not in caplog.text


def test_a_sequence_can_fill_the_context_of_the_smallest_cache(tiny_model):
    engine = Engine.load(tiny_model("gemma-27b-like"), max_batch=1)
    (reply,) = run(engine, Request("a", (5,) * 1000, 24, ignore_eos=True))
    assert (len(reply.tokens), reply.finish_reason) == (24, "length")


def test_a_stop_token_ends_the_reply(engine, monkeypatch):
    request = Request("a", (2, 9, 8), 12, seed=1)
    (free,) = run(engine, replace(request, ignore_eos=True))
    card = replace(engine.card, stop_tokens=frozenset([free.tokens[5]]))
    monkeypatch.setattr(
        engine, "_model", replace(engine._model, adapters=replace(engine._model.adapters, card=card))
    )
    (stopped,) = run(engine, request)
    assert stopped.finish_reason == "stop"
    assert stopped.tokens == free.tokens[: free.tokens.index(free.tokens[5]) + 1]


def test_prompt_lookup_saves_steps_on_a_reply_that_repeats_itself(engine):
    engine.add(Request("a", (2, *[400] * 12), 25, GREEDY, logit_bias=((400, 100),)))
    assert sum(len(event.tokens) for _ in range(6) for event in engine.step()) == 25
    assert not engine.busy


def test_right_drafts_save_steps_and_wrong_ones_change_nothing(engine, monkeypatch):
    request = Request("a", (2, 9, 8), 25, seed=3, ignore_eos=True)
    whole = [*request.prompt, *run(engine, request)[0].tokens]
    monkeypatch.setattr(
        "gemma_engine.speculation.PromptLookup.propose",
        lambda _, wanted: {
            id: [*whole[len(each.tokens) :][:2], 0, 0][: each.limit] for id, each in wanted.items()
        },
    )
    engine.add(request)
    steps = [engine.step()[0].tokens for _ in range(9)]
    assert steps == [whole[3:4], *(whole[i : i + 3] for i in range(4, 28, 3))]
    assert not engine.busy


@pytest.mark.parametrize("precision", ["bf16", "q8"])
def test_logits_that_are_not_finite_fail_that_request_alone(tiny_model, monkeypatch, precision):
    def poison_tokens_16_to_31(*arguments):
        weights = load_weights(*arguments)
        embedding = weights.arrays["embedding"].copy()
        embedding[0, 1] = 0xFF
        return replace(weights, arrays={**weights.arrays, "embedding": embedding})

    load_weights = loaded_model.load_weights
    monkeypatch.setattr(loaded_model, "load_weights", poison_tokens_16_to_31)
    engine = Engine.load(tiny_model("llama3"), precision=precision, prefix_cache=False)
    good = Request("good", (40, 41, 42), 1, GREEDY, logprobs=0)
    (expected,) = run(engine, good)
    bad, beside = run(engine, Request("bad", (40, 17, *range(50, 60)), 4, GREEDY), good)
    assert (bad.tokens, bad.finish_reason) == ([], "error")
    assert "not finite" in bad.error
    assert [beside, *run(engine, *(replace(good, id=id) for id in ("good", "other")))[:1]] == [expected] * 2


def test_serving_never_compiles(engine):
    compilations = []

    def listen(event, *_, **__):
        compilations.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        run(engine, *(Request(str(n), (7,) * n, 3, logprobs=n % 2 or None) for n in (1, 2, 17, 40, 41, 300)))
        assert not compilations
        jax.jit(lambda x: x + 1)(1)
        assert compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_the_step_holds_no_copy_of_weights_or_cache(tiny_model, monkeypatch):
    loaded = []
    load_weights = loaded_model.load_weights
    monkeypatch.setattr(loaded_model, "load_weights", lambda *a: loaded.append(load_weights(*a)) or loaded[0])
    engine = Engine.load(tiny_model("gemma-27b-like"), precision="q8")
    runner = engine._model.runner
    assert (
        runner.programs.variables["params"]["layers"]["qkv"].unsafe_buffer_pointer()
        == loaded[0].arrays["qkv"].ctypes.data
    )

    addresses = [pages.unsafe_buffer_pointer() for pages in runner.pages]
    run(engine, Request("a", (7,) * 100, 3))
    assert [pages.unsafe_buffer_pointer() for pages in runner.pages] == addresses

    for program in runner.programs.by_bucket.values():
        # Packed weights are the only bytes in the program, and the cache its only int16.
        assert "s16[" in program.as_text()
        makers = set(re.findall(r"= (?:u8|s16)\[\S* ([\w-]+)\(", program.as_text()))
        assert makers == {"parameter", "get-tuple-element"}


def test_generate(engine):
    one = engine.generate("hello there", max_tokens=8, seed=4)
    many = engine.generate(["something else", "hello there"], max_tokens=8, seed=4)
    assert many[1].tokens == one.tokens != many[0].tokens
    assert one.text == engine.card.tokenizer.decode(one.tokens)
    assert one.time_to_first_token > 0
    assert one.tokens_per_second > 0

    stop = next(one.text[i : i + 2] for i in range(2, len(one.text)) if one.text[i : i + 2].isascii())
    stopped = engine.generate("hello there", max_tokens=8, seed=4, stop=stop)
    assert (stopped.text, stopped.finish_reason) == (one.text.partition(stop)[0], "stop")


def test_generate_leaves_nothing_behind_when_a_prompt_is_refused(engine):
    with pytest.raises(RequestError, match="context"):
        engine.generate(["fine", "\x00" * 2000])
    assert not engine.busy


def test_bad_options_are_named():
    with pytest.raises(ModelError, match=r"precision.*'q5'"):
        Engine.load("random:270m", precision="q5")


def test_what_the_router_needs_imports_no_jax():
    modules = "gemma_engine.models, gemma_engine.loading.memory_plan, gemma_engine.kernels, serve_app.app"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'jax' not in sys.modules"], check=True
    )
