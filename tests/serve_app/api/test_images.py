"""Images through each protocol's official client."""

import asyncio
import base64
import threading

import numpy as np
import pytest
from PIL import Image

from gemma_engine import Engine
from gemma_engine.images import views
from tests.fake_engine import FakeEngine, fake_dispatcher, until
from tests.goldens import load_golden
from tests.pictures import blobs, data_url, disc, in_base64, saved, user
from tests.serve_app.api.client import serving
from tests.trained_tower import SMOLVLM, trained_chats

CHAT, PICTURE = "/v1/chat/completions", blobs(3, 50, 40)


@pytest.fixture(scope="module")
def engine(seeing_model):
    return Engine.load(seeing_model("gemma-e2b-like"), max_batch=4, introspection=False)


@pytest.fixture
async def api(engine):
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        yield api


@pytest.mark.slow
async def test_smolvlm_reads_and_names_colours_as_transformers_does():
    engine, errors = (
        Engine.load(
            SMOLVLM, precision="bf16", bf16_dots=False, max_batch=1, max_context=1024, introspection=False
        ),
        [],
    )
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        client = api.openai.with_options(timeout=300)
        for (name, (detail, turns)), word in zip(
            trained_chats().items(), ("harbour", "green", "lemon"), strict=True
        ):
            messages = [
                {"role": "assistant", "content": parts[0]} if index % 2 else user(*parts, detail=detail)
                for index, parts in enumerate(turns)
            ]
            reply = await client.chat.completions.create(
                model="fake", messages=messages, temperature=0, max_tokens=16, logprobs=True, top_logprobs=3
            )
            golden, (choice,) = load_golden("images")[SMOLVLM][name], reply.choices
            assert word in choice.message.content.lower()
            assert reply.usage.prompt_tokens == sum(count for _, count in golden["prompt"])
            assert reply.usage.completion_tokens == len(golden["reply"])
            ours = [[each.logprob for each in token.top_logprobs] for token in choice.logprobs.content]
            errors += list(np.abs(np.subtract(ours, golden["logprobs"][: len(ours)])).flat)
    assert np.mean(errors) < 0.005


def block(image):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": in_base64(image)},
    }


async def test_all_three_protocols_make_the_same_prompt(api):
    common = {"model": "fake", "extra_body": {"temperature": 0}}
    chat = await api.openai.chat.completions.create(
        messages=[user("A", PICTURE, "B")], max_tokens=6, **common
    )
    texts = [{"type": "input_text", "text": text} for text in "AB"]
    parts = [texts[0], {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}, texts[1]]
    response = await api.openai.responses.create(
        input=[{"role": "user", "content": parts}], max_output_tokens=6, **common
    )
    messages = [
        {
            "role": "user",
            "content": [{"type": "text", "text": "A"}, block(PICTURE), {"type": "text", "text": "B"}],
        }
    ]
    async with api.anthropic() as client:
        message = await client.messages.create(messages=messages, max_tokens=6, **common)
        counted = await client.messages.count_tokens(model="fake", messages=messages)
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert chat.usage.prompt_tokens == response.usage.input_tokens == counted.input_tokens
    assert response.usage.input_tokens_details.cached_tokens == message.usage.cache_read_input_tokens > 250
    assert (await api.get("/v1/models"))[1]["data"][0]["input_modalities"] == ["text", "image"]


@pytest.mark.parametrize(("detail", "tokens"), [("low", 64), ("auto", 256), ("high", 529)])
async def test_detail_chooses_the_budget(api, detail, tokens):
    rendered = await api.ok("/v1/chat/render", {"messages": [user(disc("red"), detail=detail)]})
    assert rendered["prompt"].count("<|image|>") == tokens


async def test_a_tools_image_follows_its_result(api, engine):
    call = {"id": "c", "function": {"name": "shot", "arguments": "{}"}}
    messages = [
        user("Go"),
        {"role": "assistant", "tool_calls": [call]},
        user("Took", PICTURE, detail="low") | {"role": "tool", "tool_call_id": "c"},
    ]
    text = (await api.ok("/v1/chat/render", {"messages": messages}))["prompt"].replace("<|image|>", "")
    assert text.endswith('Took<|"|>}<tool_response|><|image><image|>')
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block(PICTURE)]}
    use = {"type": "tool_use", "id": "c", "name": "shot", "input": {}}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert (await api.ok("/v1/messages/count_tokens", {"messages": turns}))["input_tokens"] > 250


def with_url(url, **more):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url, **more}}]}]


async def test_base64_as_tools_write_it(api):
    data = saved(PICTURE) + b"\0" * ((1 - len(saved(PICTURE))) % 3)
    spellings = base64.b64encode(data), base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")
    bodies = [
        {"messages": with_url(f"DATA:image/jpeg;base64,{each.decode()}", detail="low")} for each in spellings
    ]
    replies = [await api.ok(CHAT, body | {"seed": 0, "max_tokens": 2, "logprobs": True}) for body in bodies]
    assert replies[0]["choices"] == replies[1]["choices"] == replies[2]["choices"]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        *(
            (with_url(url), "send the image itself")
            for url in ("http://127.0.0.1:9/a.png", "file:///a.png", "a.png")
        ),
        (with_url("data:image/png;base64,not*base64"), "not valid base64"),
        (with_url(data_url(PICTURE), detail="huge"), "detail must be one of auto, low, high, original"),
        ([user(PICTURE, saved(PICTURE, "BMP"))], "image 2 is not a JPEG, PNG, GIF or WebP"),
        ([user(*[PICTURE] * 65)], "there are 65 images, and the limit is 64"),
        ([user(*[saved(Image.new("1", (8900, 8900)))] * 6, detail="low")], "400,000,000 pixels in all"),
        ([user(*[PICTURE] * 5)], "the images alone need 1260"),
        ([user(PICTURE) | {"role": "system"}, user("?")], "only in the messages of users and tools"),
    ],
    ids=range(10),
)
async def test_bad_input_is_refused_before_anything_is_decoded(api, monkeypatch, messages, cause):
    monkeypatch.delattr(views, "decode")
    status, reply = await api.post(CHAT, {"messages": messages})
    assert status == 400 and cause in reply["error"]["message"]


async def test_a_text_model_says_so():
    async with fake_dispatcher(FakeEngine()) as (dispatcher, _), serving(dispatcher) as api:
        status, reply = await api.post(CHAT, {"messages": [user(PICTURE)]})
    assert (status, reply["error"]["message"]) == (400, "this model takes no images: it has no vision tower")


async def test_text_is_answered_while_every_decoder_is_busy(api, monkeypatch):
    may_go, begun, decode = threading.Event(), [], views.decode
    monkeypatch.setattr(
        views, "decode", lambda *given: (begun.append(1), may_go.wait(30), decode(*given))[-1]
    )
    body = {"messages": [user(PICTURE, detail="low")], "max_tokens": 1, "cache_salt": "unseen"}
    pictured = asyncio.gather(*(api.ok(CHAT, body) for _ in range(40)))
    await until(lambda: len(begun) == 2)
    await api.ok(CHAT, {"messages": [user(" " * 5000 + "long enough for a thread")], "max_tokens": 1})
    may_go.set()
    await pictured


async def test_a_historys_pictures_are_decoded_once_for_each_key_and_again_only_if_evicted(
    seeing_model, monkeypatch
):
    decoded = []
    monkeypatch.setattr("PIL.ImageOps.exif_transpose", lambda image, **_: decoded.append(image.size))
    history = {"messages": [user(*(blobs(0, 50 + n, 40) for n in range(8)), "So?", detail="low")]}
    body = history | {"max_tokens": 4, "seed": 0, "logprobs": True}
    options = {"max_batch": 1, "introspection": False}
    answers = []
    counts = []
    for salts in ("aab", "a"):  # the second engine has nothing cached
        engine = Engine.load(seeing_model("gemma-e2b-like"), **options)
        async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
            for salt in salts:
                answers.append((await api.ok(CHAT, body | {"cache_salt": salt}))["choices"])
                counts.append(len(decoded))
                decoded.clear()
    assert counts == [8, 0, 8, 8]
    assert answers == answers[:1] * 4
