import asyncio

import openai
import pytest

from tests.fake_engine import EOS, FakeEngine, FakeReplica, fake_dispatcher, until
from tests.serve_app.api.client import serving

PATH = "/v1/completions"


def text_of(events):
    assert events[-1] == "[DONE]"
    return "".join(event["choices"][0]["text"] for event in events[:-1])


@pytest.mark.parametrize("tokens_per_step", [1, 2, 100])
@pytest.mark.parametrize(
    ("script", "fields", "text", "finish_reason", "tokens"),
    [
        ("a🙂b", {}, "a🙂b", "stop", 7),
        ("a🙂b", {"max_tokens": 3}, "a", "length", 3),
        ("one END two", {"stop": "END"}, "one ", "stop", 7),
        ("EN ENEND!", {"stop": ["1", "2", "3", "4", "5", "END"]}, "EN EN", "stop", 8),
        ("a.b.c.d", {"stop": ".", "min_tokens": 4}, "a.b.c", "stop", 6),
        ("xaaab", {"stop": "aa", "min_tokens": 3}, "xa", "stop", 4),
        ("one EN", {"stop": "END"}, "one EN", "stop", 7),
        ("one END", {"stop": "END", "max_tokens": 6}, "one EN", "length", 6),
        ("a<bos>b", {"stop": "os"}, "a<b", "stop", 2),
        ("a\u2028b", {"stop": ""}, "a\u2028b", "stop", 6),
    ],
)
async def test_streamed_or_not_the_reply_is_the_same(
    api, engine, tokens_per_step, script, fields, text, finish_reason, tokens
):
    engine.say(script, EOS)
    engine.tokens_per_step, engine.step_s = tokens_per_step, 0.001
    body = {"prompt": "x"} | fields
    whole = await api.ok(PATH, body)
    assert (whole["choices"][0]["text"], whole["choices"][0]["finish_reason"]) == (text, finish_reason)
    assert whole["usage"]["completion_tokens"] == tokens
    events = await api.events(PATH, body)
    assert text_of(events) == text
    reasons = [event["choices"][0]["finish_reason"] for event in events[:-1]]
    assert reasons == [None] * (len(reasons) - 1) + [finish_reason]


async def test_a_stop_string_frees_its_sequence_while_the_others_run_on(api, engine):
    engine.steps_left = 3
    reply = asyncio.create_task(api.ok(PATH, {"prompt": ["ab!", "c"], "stop": "!", "max_tokens": 5}))
    await until(lambda: engine.aborted)
    assert engine.aborted == [engine.requests[0].id]
    engine.steps_left = 2
    assert [choice["text"] for choice in (await reply)["choices"]] == ["ab", "ccccc"]


async def test_usage_comes_last_and_only_when_asked_for(api):
    body = {"prompt": "a", "max_tokens": 2}
    assert all("usage" not in event and event["choices"] for event in (await api.events(PATH, body))[:-1])
    *_, last, done = await api.events(PATH, body | {"stream_options": {"include_usage": True}})
    assert (last["choices"], last["usage"]["total_tokens"], done) == ([], 4, "[DONE]")
    events = await api.events(PATH, body | {"stream_options": {"continuous_usage_stats": True}})
    assert events[-2]["usage"]["completion_tokens"] == 2
    assert len({event["id"] for event in events[:-1]}) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [0, 2], ids=["prefill", "decode"])
async def test_a_client_that_leaves_frees_its_work(api, engine, stream, steps):
    engine.steps_left = steps
    client = asyncio.create_task((api.events if stream else api.post)(PATH, {"prompt": ["a", "b"]}))
    await until(lambda: len(engine.running) == 2 and engine.steps_left == 0)
    client.cancel()
    await until(lambda: len(engine.aborted) == 2)


async def test_a_full_queue_is_a_429_and_a_client_that_leaves_it_makes_room(engine):
    engine.steps_left = 0
    async with (
        fake_dispatcher(engine, max_batch=1, max_queue=1) as (dispatcher, _),
        serving(dispatcher) as api,
    ):
        running = asyncio.create_task(api.ok(PATH, {"prompt": "a", "max_tokens": 1}))
        await until(lambda: engine.running)
        queued = asyncio.create_task(api.post(PATH, {"prompt": "b"}))
        await until(lambda: len(dispatcher.batcher) == 1)
        with pytest.raises(openai.RateLimitError) as refusal:
            await api.openai.completions.create(model="fake", prompt="c", stream=True)
        assert (refusal.value.code, refusal.value.response.headers["retry-after"]) == ("queue_full", "1")
        queued.cancel()
        await until(lambda: len(dispatcher.batcher) == 0)
        engine.steps_left = 1
        await running
        assert len(engine.requests) == 1


async def test_a_stream_that_cannot_be_resumed_ends_with_an_error(engine):
    engine.steps_left = 1
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        stream = await api.openai.completions.create(model="fake", prompt="a", stream=True)
        assert (await anext(stream)).choices[0].text == "a"
        engine.crash = True
        await until(lambda: not dispatcher.replicas.ready)
        assert (await api.get("/health"))[0] == 503
        dispatcher.replicas.add("1", other := FakeReplica(FakeEngine(fingerprint="other")))
        with pytest.raises(openai.APIError, match="replica that ran this request was lost"):
            await anext(stream)
        other.thread.stop()


async def test_a_failure_before_the_first_token_is_told_either_way(api, engine):
    engine.script = [RuntimeError("no good")]
    status, reply = await api.post(PATH, {"prompt": "a"})
    assert (status, reply["error"]["type"]) == (500, "server_error")
    assert await api.events(PATH, {"prompt": "a"}) == [reply]


async def test_a_request_that_fails_in_the_engine_fails_alone(api, engine):
    engine.say("ok", ValueError("the logits are not finite"))
    (status, failed), fine = await asyncio.gather(
        api.post(PATH, {"prompt": "a"}), api.ok(PATH, {"prompt": "a", "max_tokens": 2})
    )
    assert (status, failed["error"]["message"]) == (500, "the logits are not finite")
    assert fine["choices"][0]["text"] == "ok"
