"""A model's own settings stand in for those that a request leaves out."""

import pytest

from gemma_engine.text import Message
from gemma_engine.text.chat import Preamble
from gemma_engine.types import Defaults, Penalties, Sampling
from tests.fake_engine import END_OF_TURN, TOKENIZER, FakeEngine

PENALTIES = Penalties(presence=0.5, repetition=1.2, window=64)
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def engine():
    preamble = Preamble("Arr.", (Message("user", "Up?"), Message("assistant", "Aye.")))
    defaults = Defaults(Sampling(min_p=0.1), PENALTIES, stop=("###",), max_tokens=20, seed=7)
    engine = FakeEngine(tokenizer=TOKENIZER.with_preamble(preamble), defaults=defaults)
    engine.say("ab###cd", END_OF_TURN)
    return engine


async def test_each_is_replaced_by_the_requests_own(api, engine):
    await api.ok("/v1/chat/completions", CHAT)
    await api.ok(
        "/v1/chat/completions", CHAT | {"min_p": 0, "presence_penalty": 0, "max_tokens": 30, "seed": 0}
    )
    assert [
        (each.sampling.min_p, each.penalties, each.max_tokens, each.seed) for each in engine.requests
    ] == [
        (0.1, PENALTIES, 20, 7),
        (0, Penalties(repetition=1.2, window=64), 30, 0),
    ]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "ab"),
        ({"stop": "x"}, "ab"),
        ({"stop": "b"}, "a"),
        ({"structured_outputs": {"choice": ["ab###cd"]}}, "ab###cd"),
        ({"ignore_eos": True, "max_tokens": 7}, "ab###cd"),
    ],
)
async def test_its_stop_strings_end_a_reply_as_its_stop_tokens_do(api, fields, text):
    assert (await api.ok("/v1/completions", {"prompt": "a"} | fields))["choices"][0]["text"] == text


async def test_anthropics_clients_hear_only_of_their_own_stop_strings(api):
    reply = await api.ok("/v1/messages", CHAT | {"max_tokens": 9})
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (
        "ab",
        "end_turn",
        None,
    )


async def test_tools_do_not_displace_its_system_message(api):
    prompt = (await api.ok("/v1/chat/render", CHAT | {"tools": [{"function": {"name": "f"}}]}))["prompt"]
    places = [prompt.index(text) for text in ("Arr.", "You can call", "Up?", "Aye.", "Hi")]
    assert places == sorted(places) and prompt.count("Arr.") == 1
