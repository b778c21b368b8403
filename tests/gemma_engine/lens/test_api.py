from dataclasses import replace

import pytest

from gemma_engine.lens.words import single_token_forms, word_tokens
from gemma_engine.models import FAMILIES, PRESETS
from tests.fake_engine import FakeEngine, fake_dispatcher
from tests.serve_app.api.client import serving

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
BODY = {"prompt": "abc", "max_tokens": 5, "temperature": 0, "ignore_eos": True}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "seed": 1, "ignore_eos": True}


@pytest.fixture
async def api(tiny):
    async with fake_dispatcher(tiny) as (dispatcher, _), serving(dispatcher) as api:
        yield api


async def choice(api, route=COMPLETE, **fields):
    return (await api.ok(route, (BODY if route == COMPLETE else HELLO) | fields))["choices"][0]


async def test_the_route_tells_the_layers_the_band_and_the_lens(api, model):
    assert await api.get("/v1/lens") == (
        200,
        {
            "model": "fake",
            "enabled": True,
            "layers": 13,
            "band": [5, 11],
            "jacobian": {"model": model.name, "layers": [4, 10, 11, 12], "texts": 2},
            "max_cells": 32768,
        },
    )


async def test_columns_are_the_last_of_the_prompt_and_each_token_fed_back(api):
    reply = await choice(api, lens={"type": "logit", "top_k": 2, "pinned": ["z", "Z"]}, logprobs=0)
    said = reply["logprobs"]["tokens"]
    assert [(column["position"], column["token"]) for column in reply["lens"]] == list(
        enumerate(["c", *said[:-1]], 3)
    )
    for column, token in zip(reply["lens"], said, strict=True):
        assert len(column["layers"]) == 12
        last = column["layers"][-1]
        assert (last["layer"], len(last["top"]), last["top"][0]["token"]) == (12, 2, token)
        assert set(last["top"][0]) == {"id", "token", "probability"}
        assert last["pinned"]["z"] == last["pinned"]["Z"]
    assert "lens" not in await choice(api)


@pytest.mark.parametrize(("asked", "first"), [("last", 3), ("all", 0), (2, 2), (99, 0)])
async def test_prompt_positions(api, asked, first):
    columns = (await choice(api, lens={"prompt_positions": asked}))["lens"]
    assert [column["position"] for column in columns] == list(range(first, 8))
    assert [cell["layer"] for cell in columns[0]["layers"]] == [4, 10, 11, 12]


@pytest.mark.parametrize(("route", "body"), [(COMPLETE, BODY), (CHAT, HELLO)])
async def test_a_stream_has_the_same_columns_and_the_prompts_first(api, route, body):
    body = body | {"lens": {"prompt_positions": "all"}, "interventions": [{"kind": "steer", "target": "q"}]}
    whole = await api.ok(route, body)
    parts = [event["choices"][0]["lens"] for event in (await api.events(route, body))[:-1]]
    assert [column for part in parts for column in part] == whole["choices"][0]["lens"]
    assert len(parts[0]) >= whole["usage"]["prompt_tokens"]


async def test_a_stop_string_cuts_the_columns_too(api):
    body = BODY | {"max_tokens": 30, "lens": {}, "logit_bias": {"400": 100}}
    word = (await api.ok("/detokenize", {"tokens": [400]}))["prompt"]
    reply = await api.ok(COMPLETE, body | {"stop": word * 3})
    assert len(reply["choices"][0]["lens"]) == reply["usage"]["completion_tokens"] == 3


async def test_steering_makes_the_model_say_the_word(api):
    steer = {"kind": "steer", "target": "q", "alpha": 1, "layers": [11, 12]}
    assert (await choice(api, interventions=[steer]))["text"] == "qqqqq" != (await choice(api))["text"]


async def test_without_max_tokens_a_reply_ends_at_the_limit_on_cells(api, monkeypatch):
    monkeypatch.setattr("serve_app.api.core.lens.MAX_CELLS", 40)
    reply = await choice(api, CHAT, max_tokens=None, lens={"prompt_positions": 3})
    assert (len(reply["lens"]), reply["finish_reason"]) == (10, "length")
    several = await api.ok(COMPLETE, BODY | {"prompt": ["a", "b"], "n": 2, "max_tokens": None, "lens": {}})
    assert [len(choice["lens"]) for choice in several["choices"]] == [2] * 4


@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"lens": {"pinned": ["ab"]}}, "lens.pinned", "or one of its pieces, ' ', 'a', 'b'"),
        ({"lens": {"layers": [13]}}, "lens.layers", "choose from 0 to 12"),
        ({"lens": {"layers": [-1]}}, "lens.layers", "choose from 0 to 12"),
        ({"lens": {"layers": [4, 4]}}, "lens.layers", "each named once"),
        ({"lens": {"layers": [5]}}, "lens.layers", 'choose from 4, 10, 11, 12, or the "logit" lens'),
        ({"lens": {"prompt_positions": "first"}}, "lens.prompt_positions", '"last", "all"'),
        ({"lens": {}, "n": 100, "max_tokens": 100}, "lens", "40,000 cells"),
        ({"interventions": [{"kind": "steer", "target": "ab"}]}, "interventions[0].target", "not one token"),
        ({"interventions": [{"kind": "steer"}]}, "interventions", "one word"),
        ({"interventions": [{"kind": "swap", "source": "a"}]}, "interventions", "a source and a target"),
        (
            {"interventions": [{"kind": "ablate", "source": "a", "layers": [20]}]},
            "interventions[0].layers",
            "0 to 12",
        ),
        ({"interventions": [{"kind": "ablate", "source": "a"}] * 5}, "interventions", "at most 4"),
    ],
)
async def test_a_refusal_says_what_to_do(api, fields, param, advice):
    status, reply = await api.post(COMPLETE, BODY | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert advice in reply["error"]["message"]


async def test_without_a_jacobian_lens_and_switched_off(tiny):
    bare = FakeEngine(lens=replace(tiny.card.lens, jacobian_layers=()))
    for engine, advice in ((bare, "--lens FILE"), (FakeEngine(lens=None), "switched introspection off")):
        async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
            steer = {"kind": "steer", "target": "a", "lens": "jacobian"}
            for fields in ({"lens": {"type": "jacobian"}}, {"interventions": [steer]}):
                status, reply = await api.post(COMPLETE, BODY | fields)
                assert status == 400
                assert advice in reply["error"]["message"]
            _, facts = await api.get("/v1/lens")
            assert (facts["enabled"], facts.get("jacobian")) == (engine is bare, None)


def test_words_and_their_forms_in_gemmas_vocabulary(test_models):
    tokenizer = FAMILIES["gemma3"].tokenizer_from_folder(
        test_models / "gemma-3-270m-hf", PRESETS["270m"].config
    )
    forms = [tokenizer.decode([token]) for token in single_token_forms(tokenizer, "Paris", "")]
    assert forms[:3] == [" Paris", "Paris", " paris"]
    assert single_token_forms(tokenizer, "\n", "") == (107,)
    words = {tokenizer.decode([token]) for token in word_tokens(tokenizer, 262144).tolist()}
    assert words & {" Paris", " été", " the", "Paris", " of", " ...", "<bos>"} == {" Paris", " été", " the"}
