"""Dropping old turns. Each character is one token, and the context holds 8,192."""

import re
from itertools import pairwise

import pytest

from tests.conversations import calling, result, say
from tests.fake_engine import END_OF_TURN, FakeEngine
from tests.serve_app.api.families import gemma4_card

CHAT = "/v1/chat/completions"
SYSTEM = say("system", "Be brief.")


@pytest.fixture
def engine():
    engine = FakeEngine()
    engine.card = gemma4_card()
    engine.script = [END_OF_TURN]
    return engine


def chat(turns):
    pairs = (
        (say("user", f"Q{n}." + "a" * 200), say("assistant", f"A{n}." + "b" * 200)) for n in range(turns)
    )
    return [SYSTEM, *(message for pair in pairs for message in pair), say("user", "Now?")]


def agent(steps):
    pairs = ((calling(("read", {"file": f"C{n}."})), result(0, f"R{n}." + "c" * 400)) for n in range(steps))
    return [SYSTEM, say("user", "The task."), *(message for pair in pairs for message in pair)]


async def prompt_for(api, messages, **fields):
    return (await api.ok("/v1/chat/render", {"messages": messages, "truncation": "auto"} | fields))["prompt"]


async def test_nothing_is_dropped_unasked_or_while_it_fits(api):
    status, reply = await api.post(CHAT, {"messages": chat(30)})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert reply["error"]["message"].startswith("This model's maximum context length is 8192 tokens")
    assert await prompt_for(api, chat(18), max_tokens=100) == await prompt_for(
        api, chat(18), truncation="disabled"
    )


@pytest.mark.parametrize(("history", "kept"), [(chat, "Q"), (agent, "The task.")])
async def test_a_growing_history_always_fits_and_its_start_seldom_moves(api, history, kept):
    prompts = [await prompt_for(api, history(length)) for length in range(1, 61)]
    for last, prompt in enumerate(prompts):
        assert prompt.startswith(f"<bos><|turn>system\nBe brief.<turn|>\n<|turn>user\n{kept}")
        numbers = [int(each) for each in re.findall(r"[QACR](\d+)\.", prompt)]
        assert numbers == [number for number in range(numbers[0], last + 1) for _ in range(2)]
        assert len(re.sub(r"<[^>]+>", "x", prompt)) <= 8192 - 1024
        assert last < 8 or len(numbers) >= 2 * 6
    moves = sum(
        not later.startswith(earlier.removesuffix("Now?<turn|>\n<|turn>model\n"))
        for earlier, later in pairwise(prompts)
    )
    assert moves == 5  # 25,000 tokens, of which 7,168 fit, in steps of 4,091


async def test_a_long_paste_goes_and_the_turns_after_it_stay(api):
    messages = [SYSTEM, say("user", "p" * 9000), say("assistant", "Read."), *chat(2)[1:]]
    assert await prompt_for(api, messages) == await prompt_for(api, chat(2))


async def test_a_last_turn_that_cannot_fit_is_refused(api):
    body = {"messages": [*chat(2), say("user", "p" * 9000)], "truncation": "auto"}
    status, reply = await api.post(CHAT, body)
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


async def test_every_protocol_says_how_many_turns_went(api, engine):
    messages = chat(20)
    asked = {"model": "fake", "truncation": "auto"}
    response = await api.ok("/v1/responses", asked | {"input": messages})
    replies = [
        response["usage"],
        (await api.ok(CHAT, asked | {"messages": messages}))["usage"],
        (await api.ok("/v1/messages", asked | {"messages": messages, "max_tokens": 32_000}))["usage"],
        await api.ok("/api/chat", {"messages": messages, "stream": False}),
    ]
    assert ([each["dropped_turns"] for each in replies], response["truncation"]) == ([20] * 4, "auto")
    assert len({request.prompt for request in engine.requests}) == 1
    assert (await api.post("/api/chat", {"messages": messages, "truncate": False}))[0] == 400
