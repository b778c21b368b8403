"""Qwen3.5 against transformers, its state under every kind of scheduling, and the d3 models on it."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from gemma_engine import Engine, ModelError
from gemma_engine.cache.layout import layout_for
from gemma_engine.loading.formats.gguf_file import read_gguf
from gemma_engine.models import FAMILIES
from gemma_engine.models.common import GgufHeader
from gemma_engine.text import tokenizer_from_gguf
from gemma_engine.types import Guidance, Request, WorkspaceOff
from loadtest.race.random_models import QWEN_KEYS
from tests.fake_engine import fake_dispatcher
from tests.gemma_engine.running import answer, greedy, prompt_errors, run
from tests.goldens import load_golden
from tests.serve_app.api.client import serving
from tests.tiny_hybrid import D3_QUESTIONS, D3_STATE, write_d3, write_hybrid_gguf

GOLDEN = load_golden("hybrid")


@pytest.fixture(scope="module")
def calm(hybrid_model):
    return Engine.load(hybrid_model, step_tokens=1024, prefix_cache=False, max_batch=2, bf16_dots=False)


@pytest.fixture(scope="module")
def busy(hybrid_model):
    """It has pages for less than two full contexts."""
    return Engine.load(
        hybrid_model, step_tokens=37, max_batch=4, max_context=1024, cache_bytes=1_900_000, bf16_dots=False
    )


def ask(id, prompt, tokens=12, **fields):
    return Request(id, tuple(prompt), tokens, seed=3, ignore_eos=True, logprobs=2, **fields)


@pytest.mark.parametrize("form", ["safetensors", "gguf", "reference"])
def test_it_matches_transformers_over_600_tokens(calm, hybrid_model, tmp_path, form):
    source = write_hybrid_gguf(hybrid_model, tmp_path / "m.gguf") if form == "gguf" else hybrid_model
    options = {"ops": "reference", "step_tokens": 16} if form == "reference" else {}
    engine = (
        calm
        if form == "safetensors"
        else Engine.load(source, max_batch=1, introspection=False, bf16_dots=False, **options)
    )
    assert prompt_errors(engine, GOLDEN).max() < 0.003
    assert greedy(engine, GOLDEN) == GOLDEN["greedy"]
    assert engine.card.tokenizer.encode("कि <think>AB") == calm.card.tokenizer.encode("कि <think>AB")


def test_chunks_batches_and_preemption_change_no_bit(calm, busy):
    text = GOLDEN["tokens"]
    requests = [ask(str(start), text[start : start + 230], 300) for start in range(4)]
    requests += [
        ask("guided", text[:9], guidance=Guidance(2, tuple(text[100:300]))),
        ask("ablated", text[:30], workspace_off=WorkspaceOff((1, 2))),
    ]
    assert list(map(answer, run(busy, *requests))) == [answer(run(calm, each)[0]) for each in requests]
    assert busy.stats.preemptions


def test_snapshots_are_left_near_a_prompts_end_and_where_prompts_part(calm, busy):
    shared, others = GOLDEN["tokens"][400:500], GOLDEN["tokens"]
    first = ask("a", shared + others[:40])
    next_turn = ask("a", [*first.prompt[:-4], *others[50:70]])
    forks = [ask("a", shared + others[start : start + 30]) for start in (100, 200)]
    for request, cached in zip((first, first, next_turn, *forks), (0, 128, 128, 0, 96), strict=True):
        (reply,) = run(busy, request)
        assert (reply.cached_tokens, answer(reply)) == (cached, answer(run(calm, request)[0]))
    together = run(busy, *(replace(first, id=id, cache_scope=b"new") for id in "abc"))
    assert [each.cached_tokens for each in together] == [0, 128, 128]


def test_the_plan_counts_the_state():
    config = FAMILIES["qwen35"].config_from_gguf(GgufHeader(QWEN_KEYS, 248_320, has_head=False))
    states, keys = layout_for(config, 4096, 256, 8).groups
    assert (states.pages, states.page_bytes) == (8 + 2, 18 * 4 * (16 * 128 * 128 + 4 * 6144))
    assert keys.page_bytes == 16 * 6 * 2 * 2 * (2 * 256 + 4)  # 6 layers of 2 heads, each with its scale


def test_it_takes_no_draft_model(hybrid_model):
    with pytest.raises(ModelError, match="cannot take back a wrong guess"):
        Engine.load(hybrid_model, draft_model=str(hybrid_model))


def test_the_real_vocabulary_passes_the_cases_of_llama_cpp():
    if not (folder := os.environ.get("GEMMA_SERVE_TEST_VOCABULARIES")):
        pytest.skip("GEMMA_SERVE_TEST_VOCABULARIES does not name llama.cpp's models folder")
    file = Path(folder, "ggml-vocab-qwen35.gguf")
    tokenizer = tokenizer_from_gguf(read_gguf([file])[0], FAMILIES["qwen35"].markup)
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, Path(f"{file}.out").read_text().splitlines(), strict=True):
        if text.isascii() or text == tokenizer.decode(tokenizer.encode(text)):  # llama.cpp leaves out NFC
            assert tokenizer.encode(text) == list(map(int, line.split()))


async def test_a_d3_model_answers_both_routes_as_transformers_does(templates, tmp_path):
    engine = Engine.load(
        write_d3(tmp_path, templates["qwen3_5_nothink"]), step_tokens=64, max_batch=4, bf16_dots=False
    )
    expected = {name: each["probabilities"] for name, each in GOLDEN["d3"].items()}
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        reply = await api.ok("/v1/systemone", {"state": D3_STATE, "questions": D3_QUESTIONS})
        assert reply["usage"]["input_tokens"] == sum(each["tokens"] for each in GOLDEN["d3"].values())
        for name, own in reply["answers"].items():
            found = [1 - own["noul"], own["noul"]] if "noul" in own else list(own["probabilities"].values())
            assert found == pytest.approx(expected[name], abs=0.001)

        question = {"type": "predicate", "instructions": "Is it late?"}
        body = {"input": [{"type": "input_json", "data": D3_STATE}], "questions": [question]}
        assert (await api.ok("/v1/decisions", body))["answers"][0]["probability"] == reply["answers"]["late"][
            "noul"
        ]
        status, refusal = await api.post("/v1/decisions", body | {"input": "a b " * 600})
        assert status == 400 and "is 2048 tokens" in refusal["error"]["message"]
        status, refusal = await api.post("/v1/completions", {"prompt": "Hi"})
        assert (status, refusal["error"]["code"]) == (400, "wrong_task")
