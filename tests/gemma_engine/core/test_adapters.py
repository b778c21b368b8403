"""Adapters give what PEFT does, and share an engine without touching each other."""

import json
import shutil
from dataclasses import replace

import pytest

from gemma_engine import Engine, ModelError, RequestError
from gemma_engine.types import Request, TokenEvent
from tests.gemma_engine.running import GREEDY, answer, prompt_errors, run
from tests.goldens import load_golden
from tests.goldens.bounds import GEMMA4_BOUNDS
from tests.tiny_adapters import ADAPTERS, ALONE, SHARING, write_tiny_adapter

GOLDENS = load_golden("adapters")
BASE = "gemma-27b-like"
SMALL = {"step_tokens": 32, "max_batch": 16, "introspection": False}


@pytest.mark.parametrize("name", SHARING)
def test_an_adapter_matches_peft_and_leaves_its_base_alone(tiny_model, tiny_adapter, name):
    base = ADAPTERS[name][0]
    engine = Engine.load(tiny_model(base), adapters={name: tiny_adapter(name)}, bf16_dots=False, **SMALL)
    bound = GEMMA4_BOUNDS[base].mean if base in GEMMA4_BOUNDS else 0.002
    assert prompt_errors(engine, GOLDENS[name], adapter=name).mean() < bound
    assert prompt_errors(engine, GOLDENS[name]).mean() > 0.05
    assert prompt_errors(engine, load_golden(base)).mean() < bound


def test_an_adapter_on_qwen3_5_matches_peft(hybrid_model, tmp_path):
    """It updates every projection of the DeltaNets, the MLPs, and attention, whose q_proj holds gates too."""
    name = "delta-net"
    adapter = write_tiny_adapter(name, tmp_path, hybrid_model)
    engine = Engine.load(hybrid_model, adapters={name: adapter}, bf16_dots=False, **SMALL)
    errors = prompt_errors(engine, GOLDENS[name], adapter=name)
    assert errors.mean() < 0.0003  # 0.00011 on any kernels
    assert errors.max() < 0.001  # 0.0004
    assert prompt_errors(engine, GOLDENS[name]).mean() > 2


@pytest.mark.parametrize("name", ALONE)
def test_an_adapter_as_the_model_finds_its_base_and_matches_peft(tiny_adapter, name):
    errors = prompt_errors(Engine.load(tiny_adapter(name), bf16_dots=False, **SMALL), GOLDENS[name])
    assert errors.mean() < 0.01  # its float32 tables are rounded to bfloat16


@pytest.fixture(scope="module")
def adapters(tiny_adapter):
    own_voice = tiny_adapter("plain")
    (own_voice / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    (own_voice / "generation_config.json").write_text(json.dumps({"eos_token_id": 77, "temperature": 0.3}))
    return {"plain": tiny_adapter("plain"), "patterns": tiny_adapter("patterns"), "own-voice": own_voice}


@pytest.fixture(scope="module")
def engine(tiny_model, adapters):
    return Engine.load(tiny_model(BASE), precision="q8", adapters=adapters, **SMALL)


def test_an_adapter_works_on_a_quantised_base(engine):
    assert prompt_errors(engine, GOLDENS["plain"], adapter="plain").mean() < 0.08
    assert prompt_errors(engine, GOLDENS["plain"]).mean() > 0.8


def test_neither_company_nor_other_adapters_change_a_bit_or_a_fingerprint(engine, tiny_model, adapters):
    prompt = tuple(GOLDENS["plain"]["tokens"])
    requests = [
        Request(str(name), prompt, 12, logprobs=2, adapter=name) for name in ("plain", None, "patterns")
    ]
    together = run(engine, *requests)
    assert len({tuple(reply.tokens) for reply in together}) == 3
    assert len(set(engine.card.fingerprints.values())) == 4
    for request, reply in zip(requests[1:], together[1:], strict=True):
        alone = Engine.load(adapters.get(request.adapter, tiny_model(BASE)), precision="q8", **SMALL)
        assert answer(run(alone, replace(request, adapter=None))[0]) == answer(reply)
        assert alone.card.fingerprint == engine.card.of(request.adapter).fingerprint


def test_a_prefix_is_reused_only_by_its_own_adapter(engine):
    order = ("plain", None, "patterns", "plain", None)
    replies = [run(engine, Request("a", (2, *[9] * 40), 1, adapter=name))[0] for name in order]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 0, 32, 32]


def test_an_adapter_has_its_own_template_stop_token_and_sampling(engine):
    card = engine.card.of("own-voice")
    assert (card.stop_tokens, card.defaults.sampling.temperature, card.defaults.sampling.top_k) == (
        {1, 106, 77},
        0.3,
        64,
    )
    request = Request("a", (2, 9), 3, GREEDY, logit_bias=((77, 100),))
    assert [run(engine, replace(request, adapter=name))[0].tokens for name in (None, "own-voice")] == [
        [77] * 3,
        [77],
    ]
    settings = {"max_tokens": 8, "temperature": 0}
    chat = engine.generate("Why?", chat=True, adapter="own-voice", **settings)
    assert chat.tokens == engine.generate("Q: Why? A:", adapter="plain", **settings).tokens


def test_an_unknown_adapter_is_refused(engine):
    with pytest.raises(RequestError, match="no adapter 'other'"):
        engine.add(Request("a", (2,), 1, adapter="other"))


def change(engine, **places):
    return engine.change_adapters(engine.prepare_adapters(places))


def test_adapters_come_and_go_in_the_middle_of_replies(engine, tiny_model, adapters, tmp_path):
    prompt = tuple(GOLDENS["plain"]["tokens"])
    base, plain, patterns = (
        Request(str(name), prompt, 12, logprobs=2, adapter=name) for name in (None, "plain", "patterns")
    )
    live = Engine.load(tiny_model(BASE), precision="q8", speculation=False, **SMALL)
    replies = {}

    def step_until(request, tokens):
        while len(replies.setdefault(request.id, TokenEvent(request.id)).tokens) < tokens:
            for event in live.step():
                replies.setdefault(event.request_id, TokenEvent(event.request_id)).extend(event)

    live.add(base)
    step_until(base, 1)
    copy = shutil.copytree(adapters["plain"], tmp_path / "plain")
    assert change(live, plain=copy) == []
    live.add(plain)
    step_until(plain, 1)
    shutil.rmtree(copy)  # one that stays is not read again
    assert change(live, patterns=adapters["patterns"], plain=copy) == []
    live.add(patterns)
    step_until(patterns, 1)
    step_until(plain, 12)
    assert change(live, patterns=adapters["patterns"]) == []
    step_until(patterns, 12)

    for request in (base, plain, patterns):
        [expected] = run(engine, request)
        assert (replies[request.id].tokens, replies[request.id].logprobs) == (
            expected.tokens,
            expected.logprobs,
        )
    assert live.card.fingerprints.items() < engine.card.fingerprints.items()


def test_prefixes_go_by_an_adapters_contents_and_not_by_its_name(tiny_model, adapters):
    engine = Engine.load(tiny_model(BASE), precision="q8", adapters={"a": adapters["plain"]}, **SMALL)

    def cached_tokens(name):
        return run(engine, Request("r", (2, *[9] * 40), 1, adapter=name))[0].cached_tokens

    assert [cached_tokens("a"), cached_tokens(None)] == [0, 0]
    change(engine, a=adapters["patterns"], b=adapters["plain"])
    assert [cached_tokens("a"), cached_tokens("b"), cached_tokens(None)] == [0, 32, 32]


def test_a_reply_ends_with_an_error_if_its_adapter_is_taken_away(tiny_model, adapters, tmp_path):
    engine = Engine.load(tiny_model(BASE), precision="q8", adapters={"a": adapters["plain"]}, **SMALL)
    engine.add(Request("r", (2, 9), 50, ignore_eos=True, adapter="a"))
    engine.step()
    with pytest.raises(ModelError, match="holds no adapter"):
        change(engine, b=tmp_path)
    assert engine.busy
    [event] = change(engine)
    assert (event.request_id, event.finish_reason, engine.busy) == ("r", "error", False)
