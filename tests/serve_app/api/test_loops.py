"""Ending a reply that repeats itself."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemma_engine.text.loops import LoopDetector, LoopRule
from tests.fake_engine import FakeEngine, fake_dispatcher, until
from tests.serve_app.api.client import serving

CHAT = "/v1/chat/completions"
ASKED = {"model": "fake", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 900}


@pytest.fixture
def engine():
    engine = FakeEngine(context=4096)
    engine.say("Well: " + "la di " * 300)
    engine.tokens_per_step = 7
    return engine


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 1), max_size=40), st.integers(1, 3), st.integers(2, 3), st.integers(0, 9))
def test_the_detector_agrees_with_looking_at_every_pattern(tokens, shortest, repeats, least):
    def is_loop(start):
        lengths = {size: max(size * repeats, least) for size in range(shortest, 6)}
        ends = {size: start[-length:] for size, length in lengths.items() if length <= len(start)}
        return any(end[size:] == end[:-size] for size, end in ends.items())

    detector = LoopDetector(LoopRule(shortest, 5, repeats, least))
    assert list(map(detector.push, tokens)) == [is_loop(tokens[: end + 1]) for end in range(len(tokens))]


@pytest.mark.parametrize(
    ("by_default", "fields", "tokens"),
    [
        (False, {}, 900),
        (False, {"end_loops": True}, 5 + 512),  # the space before the first "la" is of the pattern
        (True, {}, 5 + 512),
        (True, {"end_loops": False}, 900),
        (True, {"ignore_eos": True}, 900),
        (True, {"repetition_detection": {"max_pattern_size": 0}}, 900),
        (False, {"repetition_detection": {"max_pattern_size": 6, "min_count": 3}}, 5 + 18),
        (False, {"repetition_detection": {"max_pattern_size": 5, "min_count": 3}}, 900),
    ],
)
async def test_a_loop_ends_only_if_the_request_or_the_operator_asks(engine, by_default, fields, tokens):
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher, end_loops=by_default) as api:
        reply = await api.ok(CHAT, ASKED | fields)
        await until(lambda: not engine.running)
    (choice,) = reply["choices"]
    assert (reply["usage"]["completion_tokens"], len(choice["message"]["content"])) == (tokens, tokens)
    assert (choice["finish_reason"], choice.get("ended_by")) == ("length", "loop" if tokens < 900 else None)


async def test_every_protocol_says_why(api):
    asked = ASKED | {"input": "Hi", "end_loops": True}
    message = (await api.events("/v1/messages", asked))[-2]["delta"]
    response = await api.ok("/v1/responses", asked)
    ollama = await api.ok("/api/chat", asked | {"stream": False})
    assert (message["stop_reason"], response["status"], ollama["done_reason"]) == (
        "max_tokens",
        "incomplete",
        "length",
    )
    assert message["ended_by"] == response["ended_by"] == ollama["ended_by"] == "loop"
