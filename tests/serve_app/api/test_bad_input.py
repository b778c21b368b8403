import pytest

from tests.fake_engine import TOKENIZER

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


async def refusal(api, engine, path, body, status=400):
    got, reply = await api.post(path, body)
    assert got == status, reply
    assert set(reply["error"]) == {"message", "type", "param", "code"}
    assert reply["error"]["type"] == "invalid_request_error"
    assert not engine.requests
    return reply["error"]


async def test_bodies_that_are_not_sound_json(api, engine):
    for body in [
        b"",
        b"{",
        b"[]",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "stop": ["\\udc00"]}',
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "top_p": 1e999}',
        b'{"prompt": "a", "unknown": [{"deep": -1e999}]}',
        b'{"prompt": "a", "unknown": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    ]:
        assert "JSON" in (await refusal(api, engine, COMPLETE, body))["message"]


async def test_bad_values_are_refused_by_name(api, engine):
    for name, values in {
        "prompt": [None, 5, [], [[]], [1.5], [True], ["a", 1], [512], [[2, -1]], [10**30], ["a"] * 2049],
        "temperature": [-0.1, 2.1, "hot"],
        "top_p": [1.5],
        "top_k": [-2, 1.5],
        "max_tokens": [-1, "5", True],
        "logprobs": [-1, 21],
        "seed": [2**64],
        "stop": [5, ["a"] * 65],
        "stream": ["yes"],
        "n": [0, 129],
        "min_p": [2],
        "min_tokens": [-1, 300],
        "presence_penalty": [3],
        "repetition_penalty": [0],
        "logit_bias": [{"512": 1}, {"-1": 1}, dict.fromkeys(map(str, range(1025)), 1)],
        "stop_token_ids": [[512]],
        "model": [["fake"]],
    }.items():
        for value in values:
            error = await refusal(api, engine, COMPLETE, {"prompt": "a"} | {name: value})
            assert error["param"] == name, value


async def test_known_fields_that_cannot_be_honoured(api, engine):
    for name, value in {
        "best_of": 2,
        "functions": [{"name": "f"}],
        "modalities": ["audio"],
    }.items():
        error = await refusal(api, engine, CHAT, {"messages": HI, name: value})
        assert (error["param"], error["code"]) == (name, "unsupported_parameter")


async def test_bad_messages(api, engine):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    for messages, param, words in [
        ([], "messages", "at least 1"),
        ([{"role": "king", "content": "a"}], "messages[0].role", "'assistant'"),
        ([*HI, {"role": "user", "content": [image]}], "messages[1].content", "send the image itself"),
        ([{"role": "user", "content": [{"type": "text"}]}], "messages[0].content", "needs a string"),
        (
            [{"role": "assistant", "tool_calls": [{"id": "1"}]}],
            "messages[0].tool_calls[0].function",
            "required",
        ),
    ]:
        error = await refusal(api, engine, CHAT, {"messages": messages})
        assert error["param"] == param and words in error["message"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompt_past_the_context_names_both_numbers(api, engine, stream):
    body = {"prompt": ["fits", "a" * 299], "max_tokens": 1, "stream": stream}
    error = await refusal(api, engine, COMPLETE, body)
    assert error["code"] == "context_length_exceeded"
    assert "256" in error["message"] and "300" in error["message"]


async def test_a_huge_prompt_is_refused_without_being_tokenised(api, engine, monkeypatch):
    monkeypatch.setattr(TOKENIZER, "encode_prompt", None)
    monkeypatch.setattr(TOKENIZER, "encode_chat", None)
    text = "a" * 20_000_000
    for path, body in [
        (COMPLETE, {"prompt": text}),
        (CHAT, {"messages": [{"role": "user", "content": text}]}),
    ]:
        assert (await refusal(api, engine, path, body))["code"] == "context_length_exceeded"
    assert "32 MiB" in (await refusal(api, engine, COMPLETE, {"prompt": text * 2}, 413))["message"]


async def test_limits_on_the_amount_of_work(api, engine):
    assert "2048" in (await refusal(api, engine, COMPLETE, {"prompt": ["a"] * 17, "n": 128}))["message"]
    scoring = {"prompt": ["a" * 200] * 1000, "echo": True, "logprobs": 20}
    assert "prompt logprobs" in (await refusal(api, engine, COMPLETE, scoring))["message"]
    many = b'{"prompt": "a", "unknown": [' + b"[]," * 4_000_000 + b"[]]}"
    assert "4,000,000" in (await refusal(api, engine, COMPLETE, many, 413))["message"]


async def test_unknown_routes_and_methods_have_the_same_shape(api, engine):
    await refusal(api, engine, "/v1/files", {}, 404)
    await refusal(api, engine, "/v1/models", {}, 405)
