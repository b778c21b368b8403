from dataclasses import replace

import pytest

from gemma_engine import Engine, RequestError
from gemma_engine.types import Penalties, Request
from tests.gemma_engine.running import GREEDY, run


@pytest.fixture(scope="module")
def engine(tiny_model):
    return Engine.load(tiny_model("gemma-27b-like"), precision="q8")


def test_a_biased_stop_token_waits_for_min_tokens(engine):
    [reply] = run(engine, Request("a", (2, 9), 20, GREEDY, logit_bias=((106, 100),), min_tokens=5))
    assert (len(reply.tokens), reply.tokens[-1], reply.finish_reason) == (6, 106, "stop")
    with pytest.raises(RequestError, match="512 is outside"):
        engine.add(Request("a", (2,), 1, logit_bias=((512, 1),)))


def test_penalties_survive_a_resume(engine):
    request = Request("a", (2, 9), 60, GREEDY, ignore_eos=True, penalties=Penalties(presence=100))
    [whole] = run(engine, request)
    assert len(set(whole.tokens)) == 60
    assert run(engine, replace(request, generated=tuple(whole.tokens[:30])))[0].tokens == whole.tokens[30:]


def test_a_penalty_with_a_window_counts_only_the_last_tokens_and_the_prompts_too(engine):
    plain = Request("a", (2, 9), 40, GREEDY, logit_bias=((7, 90), (8, 60), (9, 30)), ignore_eos=True)
    [reply] = run(engine, replace(plain, prompt=(2, 7), penalties=Penalties(presence=100, window=2)))
    assert reply.tokens == ([8, 9, 7] * 14)[:40]  # the likeliest that is not among the last two


def test_prefixes_are_shared_only_within_a_scope(engine):
    requests = [Request("a", (7,) * 40, 1, cache_scope=scope) for scope in (b"one", b"two", b"one")]
    assert [run(engine, request)[0].cached_tokens for request in requests] == [0, 0, 32]


def test_the_fingerprint_tells_apart_what_answers_differently(engine, tiny_model):
    def fingerprint(**options):
        return Engine.load(tiny_model("gemma-27b-like"), **{"precision": "q8"} | options).card.fingerprint

    assert fingerprint(threads=1, max_batch=2, speculation=False) == engine.card.fingerprint
    others = [fingerprint(precision="q4"), fingerprint(screened_head=False), fingerprint(max_context=64)]
    assert len({engine.card.fingerprint, *others}) == 4
