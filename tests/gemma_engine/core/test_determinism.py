"""The same request gives the same bits, whatever else the engine is doing."""

import random
from dataclasses import replace
from itertools import cycle

import pytest

from gemma_engine import Engine, kernels
from gemma_engine.speculation import prompt_lookup
from gemma_engine.types import Request, Sampling
from tests.gemma_engine.running import GREEDY, answer, drain, run

PLAIN = {"prefix_cache": False, "speculation": False}
SAMPLINGS = [GREEDY, Sampling(1.0, 64, 0.95), Sampling(0.8, 0, 0.9), Sampling()]


def make_requests():
    rng = random.Random(0)
    shared = rng.choices(range(512), k=150)
    return [
        Request(
            id=str(index),
            prompt=(*shared[: rng.choice([0, 0, 70, 150])], *rng.choices(range(512), k=rng.randint(1, 160))),
            max_tokens=rng.randint(20, 60),
            sampling=SAMPLINGS[index % 4],
            seed=index,
            ignore_eos=True,
            logprobs=None if index % 3 == 0 else 2,
            prompt_logprobs=index % 6 == 1,
        )
        for index in range(16)
    ]


REQUESTS = make_requests()


@pytest.fixture(scope="module", params=["bf16", "q8", "int8", "q4"])
def load(request, tiny_model):
    return lambda **options: Engine.load(tiny_model("gemma-27b-like"), precision=request.param, **options)


@pytest.fixture(scope="module")
def alone(load):
    engine = load(threads=1, **PLAIN)
    return [answer(run(engine, request)[0]) for request in REQUESTS]


@pytest.mark.parametrize(
    "options", [{"threads": 1, **PLAIN}, {"threads": 2}, {"threads": 3, "step_tokens": 7}], ids=str
)
def test_in_a_batch_on_any_threads_in_any_chunks(load, alone, options):
    assert [answer(reply) for reply in run(load(**options), *REQUESTS)] == alone


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_preempted(load, alone, prefix_cache):
    engine = load(cache_bytes=900_000, max_context=384, step_tokens=32, prefix_cache=prefix_cache)
    assert [answer(reply) for reply in run(engine, *REQUESTS)] == alone
    assert engine.stats.preemptions > 0


def test_one_at_a_time_with_prefix_hits(load, alone):
    engine = load(threads=2)
    replies = [run(engine, request)[0] for request in REQUESTS]
    assert [answer(reply) for reply in replies] == alone
    assert max(reply.cached_tokens for reply in replies) == 144


def test_with_drafts_that_are_accepted_and_drafts_that_are_not(load, monkeypatch):
    """Two favoured tokens make a reply that often repeats itself, and often seems about to."""
    request = Request("a", (2, 3), 120, Sampling(5.0), logprobs=2, logit_bias=((7, 100), (9, 96)))
    engine = load()
    events = []
    drafts = []
    propose = prompt_lookup.PromptLookup.propose

    def propose_and_record(lookup, wanted):
        proposals = propose(lookup, wanted)
        for guesses in proposals.values():
            drafts.extend(guesses)
        return proposals

    monkeypatch.setattr(prompt_lookup.PromptLookup, "propose", propose_and_record)
    engine.add(request)
    while engine.busy:
        events += engine.step()
    assert 0 < sum(len(event.tokens) - 1 for event in events) < len(drafts)
    for event in events[1:]:
        events[0].extend(event)
    assert answer(events[0]) == answer(run(load(**PLAIN), request)[0])


def test_resumed_from_the_tokens_so_far(load, alone):
    resumed = [
        replace(request, generated=tuple(tokens[:9]))
        for request, (tokens, *_) in zip(REQUESTS, alone, strict=True)
    ]
    for reply, (tokens, logprobs, *_) in zip(run(load(), *resumed), alone, strict=True):
        assert (reply.tokens, reply.logprobs, reply.prompt_logprobs) == (tokens[9:], logprobs[9:], [])


def test_beside_aborted_requests(load, alone):
    engine = load(step_tokens=64)
    for request in REQUESTS:
        engine.add(replace(request, id=f"doomed {request.id}"))
    engine.step()
    for request in REQUESTS:
        engine.add(request)
        engine.abort(f"doomed {request.id}")
    replies = drain(engine)
    assert [answer(replies.pop(request.id)) for request in REQUESTS] == alone
    assert not replies


def test_every_vector_variant_gives_the_same_bits_and_fingerprint(k_quant_model, monkeypatch):
    """On 1 to 128 threads. AMX differs only in bf16, which this model has none of."""
    variants, results = kernels.runnable_variants()[:-1], []
    if not variants:
        pytest.skip("this CPU has only the portable kernels")
    for variant, threads in zip([variants[0], *variants], cycle([1, 128, 5]), strict=False):
        monkeypatch.setenv(kernels.VARIANT_VARIABLE, variant)
        engine = Engine.load(k_quant_model, threads=threads, max_batch=8)
        assert engine.card.kernels == variant
        results.append((engine.card.fingerprint, [answer(reply) for reply in run(engine, *REQUESTS[:6])]))
    assert results == results[:1] * len(results)


@pytest.mark.slow
def test_real_gemma_in_a_crowd_and_past_its_window(test_models):
    model, rng = test_models / "gemma-3-270m-q8_0.gguf", random.Random(1)
    prefix, first, second = (tuple(rng.choices(range(1000, 9000), k=530)) for _ in range(3))
    requests = [
        Request(name, prompt, 6, Sampling(1.0, 64, 0.95), logprobs=1, ignore_eos=True)
        for name, prompt in (("p+x", prefix + first), ("p+y", prefix + second), ("p", prefix))
    ]
    cold = Engine.load(model, threads=1, max_batch=1, **PLAIN)
    expected = [answer(run(cold, request)[0]) for request in requests]

    warm = Engine.load(model, threads=2, max_batch=16, step_tokens=100)
    crowd = [Request(f"other {i}", tuple(rng.choices(range(9000), k=5)), 12, GREEDY) for i in range(15)]
    replies = [run(warm, *crowd, requests[0])[-1], *(run(warm, request)[0] for request in requests[1:])]
    assert [answer(reply) for reply in replies] == expected
    assert [reply.cached_tokens for reply in replies] == [0, 528, 528]
