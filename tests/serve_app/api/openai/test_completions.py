import pytest

from gemma_engine.types import Logprob, Sampling
from serve_app.api.openai.logprobs import LogprobTable
from tests.fake_engine import BOS, EOS, TOKENIZER

PATH = "/v1/completions"
A, B, C = TOKENIZER.encode("abc")


async def test_the_openai_client_gets_a_completion_with_usage(api, engine):
    engine.cached_tokens = 2
    reply = await api.openai.completions.create(model="fake", prompt="abc", max_tokens=5)
    assert (reply.object, reply.model, reply.system_fingerprint) == ("text_completion", "fake", "fake-1")
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [("abcab", "length")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (4, 5, 9)
    assert reply.usage.prompt_tokens_details.cached_tokens == 2


@pytest.mark.parametrize("prompt", ["ab", "<bos>ab", [A, B], [BOS, A, B], ["ab"], [[A, B]]])
async def test_every_form_of_prompt_gets_exactly_one_bos(api, engine, prompt):
    reply = await api.ok(PATH, {"prompt": prompt})
    assert engine.requests[0].prompt == (BOS, A, B)
    assert reply["usage"]["prompt_tokens"] == 3


async def test_without_special_tokens_the_prompt_runs_as_sent(api, engine):
    await api.ok(PATH, {"prompt": "a<end_of_turn>", "add_special_tokens": False})
    assert engine.requests[0].prompt == (A, 106)


async def test_several_prompts_give_indexed_choices_and_summed_usage(api):
    body = {"prompt": ["a", [B], "c\0"], "max_tokens": 3}
    reply = await api.ok(PATH, body)
    assert [(c["index"], c["text"]) for c in reply["choices"]] == [(0, "aaa"), (1, "bbb"), (2, "c\0c")]
    assert reply["usage"]["total_tokens"] == 7 + 9
    texts = ["", "", ""]
    for chunk in (await api.events(PATH, body))[:-1]:
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert texts == ["aaa", "bbb", "c\0c"]


@pytest.mark.parametrize(("length", "expected"), [(3, 16), (250, 5)])
async def test_the_default_length_is_16_or_what_the_context_leaves(api, length, expected):
    reply = await api.ok(PATH, {"prompt": "a" * length})
    assert reply["usage"]["completion_tokens"] == expected


async def test_a_stop_token_is_counted_but_not_shown_unless_ignored(api, engine):
    engine.say("hi", EOS)
    reply = await api.ok(PATH, {"prompt": "a"})
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("hi", "stop")
    assert reply["usage"]["completion_tokens"] == 3
    reply = await api.ok(PATH, {"prompt": "a", "ignore_eos": True, "max_tokens": 4})
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("hi<eos>h", "length")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, Sampling(0.7, 64, 0.95)),
        ({"temperature": 0}, Sampling(0, 64, 0.95)),
        ({"top_k": 5, "top_p": 1}, Sampling(0.7, 5, 1)),
        ({"top_k": -1}, Sampling(0.7, 0, 0.95)),
        ({"top_k": 10**30}, Sampling(0.7, 0, 0.95)),
    ],
)
async def test_sampling_fields_that_are_left_out_take_the_models_own(api, engine, fields, expected):
    await api.ok(PATH, {"prompt": "a"} | fields)
    assert engine.requests[0].sampling == expected


async def test_the_router_picks_a_seed_unless_given_one(api, engine):
    for fields in ({"seed": 0}, {"seed": -1}, {}, {}):
        await api.ok(PATH, {"prompt": "a"} | fields)
    zero, negative, first, second = (request.seed for request in engine.requests)
    assert (zero, negative) == (0, 2**64 - 1)
    assert first != second


async def test_scoring_as_lm_eval_asks_for_it(api, engine):
    engine.script = [EOS]
    body = {"prompt": [[BOS, A, B, C], [BOS, A]], "echo": True, "logprobs": 1, "max_tokens": 1}
    first, second = (await api.ok(PATH, body))["choices"]
    assert first["text"] == "<bos>abc"
    assert first["logprobs"] == {
        "tokens": ["<bos>", "a", "b", "c", "<eos>"],
        "token_logprobs": [None, -0.125, -0.25, -0.375, -0.5],
        "top_logprobs": [None, {"a": -0.125}, {"b": -0.25}, {"c": -0.375}, {"<eos>": -0.5}],
        "text_offset": [0, 5, 6, 7, 8],
    }
    assert second["index"] == 1
    assert [len(column) for column in second["logprobs"].values()] == [3] * 4


@pytest.mark.parametrize("prompt", ["ab", [A, B]])
async def test_a_bos_that_we_supply_is_never_echoed(api, prompt):
    [choice] = (await api.ok(PATH, {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}))[
        "choices"
    ]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "length")
    assert choice["logprobs"]["tokens"] == ["a", "b"]
    assert choice["logprobs"]["token_logprobs"] == [None, -0.25]


async def test_streamed_logprobs_join_up_to_the_unstreamed_ones(api, engine):
    engine.step_s = 0.002
    body = {"prompt": "é!", "echo": True, "logprobs": 2, "max_tokens": 3}
    [whole] = (await api.ok(PATH, body))["choices"]
    assert whole["logprobs"]["tokens"] == ["bytes:\\xc3", "bytes:\\xa9", "!"] * 2
    assert whole["logprobs"]["text_offset"] == [0, 0, 1, 2, 2, 3]
    assert whole["logprobs"]["top_logprobs"][-1] == {"!": -0.75, "x": -1.75}
    chunks = [event["choices"][0] for event in (await api.events(PATH, body))[:-1]]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"] == "é!é!"
    for name, column in whole["logprobs"].items():
        assert [entry for chunk in chunks for entry in chunk["logprobs"][name]] == column


def test_tokens_spelt_alike_do_not_overwrite_each_other():
    class Alike:
        def token_bytes(self, token):
            return b"A"

    table = LogprobTable(Alike())
    table.extend([(9, Logprob(-3.0, ((7, -1.0), (8, -2.0))))])
    assert table.take()["top_logprobs"] == [{"token_id:7": -1.0, "token_id:8": -2.0, "A": -3.0}]
