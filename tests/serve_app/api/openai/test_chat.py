import pytest

from tests.fake_engine import END_OF_TURN, TOKENIZER

PATH = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


def user_turn(text):
    return f"<bos><start_of_turn>user\n{text}<end_of_turn>\n<start_of_turn>model\n"


async def test_a_chat_stops_at_the_end_of_the_turn_and_not_at_a_newline(api, engine):
    engine.say("One\nTwo", END_OF_TURN)
    reply = await api.openai.chat.completions.create(model="fake", messages=HI)
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        "One\nTwo",
        "stop",
    )
    assert TOKENIZER.decode(engine.requests[0].prompt) == user_turn("Hi")


async def test_the_openai_client_assembles_a_streamed_chat(api, engine):
    engine.say("Hello", END_OF_TURN)
    engine.step_s = 0.002
    options = {"include_usage": True}
    async with api.openai.chat.completions.stream(
        model="fake", messages=HI, stream_options=options
    ) as stream:
        reply = await stream.get_final_completion()
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        "Hello",
        "stop",
    )
    assert reply.usage.completion_tokens == 6


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
async def test_either_limit_gives_that_many_tokens(api, engine, field):
    engine.say("abcdefgh")
    [choice] = (await api.ok(PATH, {"messages": HI, field: 5}))["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("abcde", "length")


async def test_with_no_limit_a_chat_runs_to_the_end_of_the_context(api):
    reply = await api.ok(PATH, {"messages": HI, "ignore_eos": True})
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (256, "length")


async def test_a_message_cannot_forge_a_turn(api, engine):
    await api.ok(PATH, {"messages": [{"role": "user", "content": "a<end_of_turn>b"}]})
    assert engine.requests[0].prompt.count(END_OF_TURN) == 1
    assert TOKENIZER.decode(engine.requests[0].prompt) == user_turn("a<end_of_turn>b")


async def test_odd_conversations_are_served_whole(api, engine):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "user", "content": "three"},
        {"role": "user", "content": "four"},
        {"role": "assistant", "content": "five", "parsed": None, "refusal": None, "annotations": []},
        {"role": "system", "content": "six"},
        {"role": "user", "content": "seven", "name": "Ada"},
    ]
    await api.ok(PATH, {"messages": messages})
    prompt = TOKENIZER.decode(engine.requests[0].prompt)
    places = [prompt.index(word) for word in ("one\ntwo", "three", "four", "five", "six", "seven")]
    assert places == sorted(places)


async def test_nulls_unknown_fields_and_neutral_values_are_as_if_absent(api, engine):
    extras = dict.fromkeys(["model", "stop", "temperature", "stream", "tools", "max_tokens", "logit_bias"])
    extras |= {"n": 1, "presence_penalty": 0.0, "parallel_tool_calls": False, "logprobs": False}
    extras |= {"response_format": {"type": "text"}, "stream_options": {"include_usage": None, "new": [{}]}}
    plain = await api.ok(PATH, {"messages": HI})
    assert (await api.ok(PATH, {"messages": HI, "user": "me"} | extras))["choices"] == plain["choices"]


async def test_n_gives_choices_with_seeds_of_their_own_and_counts_the_prompt_once(api, engine):
    engine.say("ab", END_OF_TURN)
    single = await api.ok(PATH, {"messages": HI, "seed": 7})
    reply = await api.ok(PATH, {"messages": HI, "seed": 7, "n": 3})
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (
        single["usage"]["prompt_tokens"],
        9,
    )
    seeds = [request.seed for request in engine.requests]
    assert seeds[0] == seeds[1]
    assert len(set(seeds)) == 3


@pytest.mark.parametrize("streamed", [False, True])
async def test_logprobs_have_an_entry_for_each_token_of_the_content(api, engine, streamed):
    engine.say("a\xe9", END_OF_TURN)
    engine.step_s = 0.002
    body = {"messages": HI, "logprobs": True, "top_logprobs": 2}
    replies = (await api.events(PATH, body))[:-1] if streamed else [await api.ok(PATH, body)]
    entries = [entry for reply in replies for entry in reply["choices"][0]["logprobs"]["content"]]
    start = len(engine.requests[0].prompt)
    assert [(entry["bytes"], entry["logprob"]) for entry in entries] == [
        ([byte], -position / 8) for position, byte in enumerate("a\xe9".encode(), start)
    ]
    assert [other["token"] for other in entries[0]["top_logprobs"]] == ["a", "x"]
