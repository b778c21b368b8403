"""Ollama's routes, through its official client."""

import json
from dataclasses import replace

import numpy as np
import ollama
import pytest

from gemma_engine import Engine
from gemma_engine.types import Penalties, Sampling
from serve_app.api.core import generating
from tests.fake_engine import FakeEngine, fake_dispatcher
from tests.pictures import blobs, saved, user
from tests.serve_app.api.client import serving
from tests.serve_app.api.families import gemma4_card
from tests.serve_app.api.test_agents import HI, PEARS, PLUMS, THOUGHT, assert_the_loop_went_on, prompts, say
from tests.tiny_embedders import write_tiny_embedder


@pytest.fixture
def engine():
    engine = FakeEngine(step_s=0.0005)
    engine.card = replace(gemma4_card(), family="gemma4", num_parameters=5_120_000_000, weight_bytes=99)
    return engine


@pytest.fixture
async def client(api):
    async with ollama.AsyncClient(api.url) as client:
        yield client


def price(fruit: str) -> int:
    """Of a pound."""
    return {"pears": 17, "plums": 82}[fruit]


async def test_a_streamed_tool_loop(client, engine):
    async def ask():
        return [
            part
            async for part in await client.chat(
                "fake:latest", messages, tools=[price], think=True, stream=True
            )
        ]

    messages = [{"role": "system", "content": "Be brief."}, *HI]
    say(engine, THOUGHT + PEARS + PLUMS)
    parts = await ask()
    calls = [call for part in parts for call in part.message.tool_calls or ()]
    thinking = "".join(part.message.thinking or "" for part in parts)
    assert (thinking, [call.function.arguments for call in calls]) == (
        "Two prices.",
        [{"fruit": "pears"}, {"fruit": "plums"}],
    )
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]

    messages.append({"role": "assistant", "thinking": thinking, "tool_calls": calls})
    messages += [
        {"role": "tool", "tool_name": "price", "content": str(price(**call.function.arguments))}
        for call in calls
    ]
    say(engine, "<channel|>99 in all.")
    *parts, last = await ask()
    assert ("".join(part.message.content for part in parts), last.message.content) == ("99 in all.", "")
    assert (last.done_reason, last.prompt_eval_count, last.eval_count) == (
        "stop",
        len(engine.requests[1].prompt),
        12,
    )
    assert last.total_duration >= last.prompt_eval_duration + last.eval_duration - 2 > 0
    assert_the_loop_went_on(engine)


async def test_results_find_their_calls_by_id_by_name_or_in_order(api, engine):
    say(engine, "")
    calls = [{"id": name * 2, "function": {"name": name}} for name in "abc"]
    results = [{"tool_name": "c", "content": "3"}, {"tool_call_id": "bb", "content": "2"}, {"content": "1"}]
    messages = [
        *HI,
        {"role": "assistant", "tool_calls": calls},
        *({"role": "tool"} | each for each in results),
    ]
    await api.ok("/api/chat", {"messages": messages, "stream": False})
    written = prompts(engine)[0].replace('<|"|>', "").split("response:")[1:]
    assert [each[:10] for each in written] == ["a{value:1}", "b{value:2}", "c{value:3}"]


async def test_a_cut_call_is_left_out(client, engine):
    say(engine, PEARS + PLUMS)
    reply = await client.chat("fake", HI, tools=[price], options={"num_predict": len(engine.script) - 6})
    assert (reply.done_reason, len(reply.message.tool_calls)) == ("length", 1)


async def test_generate_with_the_template_or_raw(client, engine):
    say(engine, THOUGHT + "Blue.")
    reply = await client.generate(
        "fake", "Sky?", system="Be brief.", think="high", logprobs=True, top_logprobs=2
    )
    assert (reply.thinking, reply.response, len(reply.logprobs[-1].top_logprobs)) == (
        "Two prices.",
        "Blue.",
        2,
    )
    say(engine, "Blue. Or not")
    parts = [
        part
        async for part in await client.generate(
            "fake", "Sky:", raw=True, stream=True, options={"stop": ["."]}
        )
    ]
    assert "".join(part.response for part in parts) == "Blue"
    assert prompts(engine) == [
        "<bos><|turn>system\n<|think|>\nBe brief.<turn|>\n<|turn>user\nSky?<turn|>\n<|turn>model\n",
        "<bos>Sky:",
    ]


@pytest.mark.parametrize(
    ("options", "field", "value"),
    [
        (
            {"temperature": 0.5, "top_k": 40.0, "top_p": 0.9, "min_p": 0.1},
            "sampling",
            Sampling(0.5, 40, 0.9, 0.1),
        ),
        ({"repeat_penalty": 1.1}, "penalties", Penalties(repetition=1.1, window=64)),
        ({"presence_penalty": 1, "repeat_last_n": -1}, "penalties", Penalties(presence=1, window=8192)),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0}, "penalties", Penalties()),
        ({"seed": 0, "num_ctx": 2048, "num_gpu": 99}, "seed", 0),
        ({"num_predict": -1}, "max_tokens", 8192 - 18),
    ],
)
async def test_options(api, engine, options, field, value):
    say(engine, "")
    await api.ok("/api/chat", {"messages": HI, "options": options, "stream": False})
    assert getattr(engine.requests[0], field) == value


async def test_a_format_becomes_a_grammar(client, engine):
    say(engine, "{}")
    for format in ("", "json", {"properties": {"fruit": {}}}):
        await client.chat("fake", HI, format=format)
    plain, any_json, fruit = (request.grammar for request in engine.requests)
    assert (plain, "%json" in any_json, "fruit" in fruit) == (None, True, True)


async def test_what_apps_ask_before_they_chat(api, client, engine):
    (listed,) = (await client.list()).models
    assert (listed.model, listed.size, listed.details.parameter_size) == ("fake:latest", 99, "5.1B")
    shown = await client.show(listed.model)
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 8192
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert [each.context_length for each in (await client.ps()).models] == [8192]
    assert (await client.pull("fake")).status == "success"
    assert (await client.generate("fake")).done_reason == "load"
    assert (await client.chat("fake", keep_alive=0)).done_reason == "unload"
    assert tuple(map(int, (await api.get("/api/version"))[1]["version"].split("."))) >= (0, 6, 4)
    async with api.http.head("/") as response:
        assert response.status == 200
    assert not engine.requests
    await api.ok("/v1/chat/completions", {"model": listed.model, "messages": HI, "max_tokens": 1})


async def test_errors_are_plain_strings_before_and_within_a_stream(client, engine):
    for failing, status, words in [
        (client.chat("other", HI), 404, "there is no model 'other'"),
        (client.pull("other"), 404, "there is no model 'other'"),
        (client.delete("fake"), 404, "its operator chooses the models"),
        (client.generate("fake", "a", suffix="b"), 400, "suffix is not supported"),
        (client.generate("fake", "a" * 9000), 400, "maximum context length is 8192"),
        (client.embed("fake", "a"), 400, "gives no embeddings"),
    ]:
        with pytest.raises(ollama.ResponseError) as error:
            await failing
        assert (error.value.status_code, isinstance(error.value.error, str), words in error.value.error) == (
            status,
            True,
            True,
        )
    engine.script = [*engine.card.tokenizer.encode("ok"), ValueError("no good")]
    with pytest.raises(ollama.ResponseError, match="no good"):
        _ = [part async for part in await client.chat("fake", HI, stream=True)]


async def test_a_stream_speaks_while_its_prompt_is_read(api, engine, monkeypatch):
    monkeypatch.setattr(generating, "KEEP_ALIVE_S", 0.01)
    engine.steps_left = 0
    async with api.http.post("/api/chat", json={"messages": HI}) as response:
        line = json.loads(await response.content.readline())
    assert (response.content_type, line["message"]["content"], line["done"]) == (
        "application/x-ndjson",
        "",
        False,
    )


async def test_an_image_gives_the_reply_that_openais_route_does(seeing_model):
    engine = Engine.load(seeing_model("gemma-e2b-like"), max_batch=1, introspection=False)
    picture = blobs(0, 40, 30)
    async with (
        fake_dispatcher(engine) as (dispatcher, _),
        serving(dispatcher) as api,
        ollama.AsyncClient(api.url) as client,
    ):
        ours = await client.generate(
            "fake", "What?", images=[saved(picture)], options={"seed": 1, "num_predict": 8}
        )
        theirs = await api.ok(
            "/v1/chat/completions", {"messages": [user(picture, "What?")], "seed": 1, "max_tokens": 8}
        )
        assert "vision" in (await client.show("fake")).capabilities
    assert (ours.response, ours.prompt_eval_count) == (
        theirs["choices"][0]["message"]["content"],
        theirs["usage"]["prompt_tokens"],
    )


async def test_embeddings_are_those_of_openais_route_and_a_cut_text_is_reported(tmp_path):
    engine = Engine.load(write_tiny_embedder("embedding-gemma", tmp_path), step_tokens=48)
    texts = ["Short.", "long " * 200]
    async with (
        fake_dispatcher(engine) as (dispatcher, _),
        serving(dispatcher) as api,
        ollama.AsyncClient(api.url) as client,
    ):
        data = (await api.ok("/v1/embeddings", {"input": texts, "truncate_prompt_tokens": -1}))["data"]
        assert (await client.embed("fake", texts)).embeddings == [each["embedding"] for each in data]
        assert (await client.embeddings("fake", texts[0])).embedding == data[0]["embedding"]
        (short,) = (await client.embed("fake", texts[0], dimensions=8)).embeddings
        assert (len(short), np.linalg.norm(short)) == (8, pytest.approx(1))
        assert (await api.ok("/api/embed", {"input": texts}))["truncated"] == [1]
        with pytest.raises(ollama.ResponseError, match="maximum context length"):
            await client.embed("fake", texts, truncate=False)
