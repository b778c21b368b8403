"""Embeddings and reranking, over real engines."""

import asyncio
import functools
import json
import math
import sys
from dataclasses import replace
from datetime import date

import numpy as np
import pytest

from gemma_engine import Engine, ModelError
from gemma_engine.loading import open_checkpoint
from gemma_engine.text.template import JinjaFormat
from serve_app.api.extensions.rerank import INSTRUCTION, SYSTEM, RerankBody, _prompts
from tests.fake_engine import FakeEngine, counted, fake_dispatcher, until
from tests.goldens import load_golden
from tests.serve_app.api.client import admission, serving
from tests.tiny_embedders import EMBEDDERS, PROMPTS, TEXTS, write_embedding_gemma_gguf, write_tiny_embedder
from tests.tiny_models import write_tiny_model

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
GEMMA = "embedding-gemma"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: write_tiny_embedder(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def load():
    return functools.cache(lambda model, **options: Engine.load(model, **{"step_tokens": 48} | options))


@pytest.fixture
def engine(load, folder):
    return load(folder(GEMMA))


async def vectors(api, texts, **fields):
    return [each["embedding"] for each in (await api.ok(EMBED, {"input": texts} | fields))["data"]]


@pytest.mark.parametrize("name", [*EMBEDDERS, "gguf", "reference"])
async def test_vectors_match_sentence_transformers_and_have_the_same_bits_in_any_batch(
    load, folder, tmp_path, name
):
    source = folder(name if name in EMBEDDERS else GEMMA)
    if name == "gguf":
        source = write_embedding_gemma_gguf(source, tmp_path / "m.gguf")
    engine = load(source, ops=name) if name == "reference" else load(source)
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        reply = await api.openai.embeddings.create(
            model="fake", input=TEXTS, extra_body={"prompt_name": "query"}
        )
        together = [each.embedding for each in reply.data]
        cosines = (np.array(together) * load_golden("embeddings")[name if name in EMBEDDERS else GEMMA]).sum(
            axis=1
        )
        np.testing.assert_allclose(cosines, 1, atol=5e-5)
        if name != "reference":
            assert [(await vectors(api, text, prompt_name="query"))[0] for text in TEXTS] == together


def test_ollamas_file_is_the_same_model_and_one_without_dense_layers_is_refused(folder, tmp_path):
    original = open_checkpoint(str(folder(GEMMA)))
    ollama = open_checkpoint(
        str(write_embedding_gemma_gguf(folder(GEMMA), tmp_path / "o", "gemma3", ("dense.0", "dense.1")))
    )
    assert (ollama.config, ollama.embedder) == (original.config, original.embedder)
    with pytest.raises(ModelError, match="lacks EmbeddingGemma's dense layers"):
        open_checkpoint(str(write_embedding_gemma_gguf(folder(GEMMA), tmp_path / "bare", dense=())))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", [], "no modules.json says how"),
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "max pooling"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "cls"]}, "mean and cls pooling"),
        ("1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": False}, "leaves out the prompt"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "with ReLU"),
    ],
)
def test_modules_that_would_give_other_vectors_are_refused(tmp_path, file, content, message):
    (write_tiny_embedder(GEMMA, tmp_path) / file).write_text(json.dumps(content))
    with pytest.raises(ModelError, match=message):
        open_checkpoint(str(tmp_path))


async def test_prompts_tokens_dimensions_and_truncation(api, engine):
    (named,), (typed,) = (
        await vectors(api, "Mars", prompt_name="document"),
        await vectors(api, PROMPTS["document"] + "Mars"),
    )
    tokens = [2, *engine.card.tokenizer.encode(PROMPTS["document"] + "Mars"), 1]
    assert [named] == [typed] == await vectors(api, tokens, own_token_ids=True)
    (short,) = await vectors(api, tokens, own_token_ids=True, dimensions=8)
    np.testing.assert_allclose(short, named[:8] / np.linalg.norm(named[:8]), rtol=1e-6)
    assert await vectors(api, "a" * 9999, truncate_prompt_tokens=-1) == await vectors(api, "a" * 398)
    assert await vectors(api, "abcdef", truncate_prompt_tokens=5) == await vectors(api, "abc")
    cut = await vectors(api, tokens, own_token_ids=True, truncate_prompt_tokens=3)
    assert cut == await vectors(api, tokens[:3], own_token_ids=True)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (EMBED, {"input": ["a", "a" * 399]}, "is 400 tokens, but input[1] has 401"),
        (EMBED, {"input": ["a", ""]}, "input[1] is empty"),
        (EMBED, {"input": [[2, 512]], "own_token_ids": True}, "outside the vocabulary"),
        (EMBED, {"input": [[2, 9]]}, "set check_embedding_ctx_length=False"),
        (EMBED, {"input": [2, 9], "own_token_ids": True, "prompt_name": "query"}, "leave out prompt_name"),
        (EMBED, {"input": "a", "prompt_name": "query", "truncate_prompt_tokens": 4}, "cut to nothing"),
        (EMBED, {"input": "a", "dimensions": 97}, "at most the model's 96"),
        (EMBED, {"input": "a", "prompt_name": "passage"}, "it has: query, document"),
        ("/v1/responses", {"model": "fake", "input": "a"}, "this is an embedding model"),
        (RERANK, {"query": "a", "documents": ["b"]}, "this is an embedding model"),
    ],
)
async def test_what_cannot_be_embedded_is_named(api, route, body, words):
    status, refusal = await api.post(route, body)
    assert (status, words in refusal["error"]["message"]) == (400, True), refusal


async def test_one_service_chats_and_embeds_and_a_job_embeds_a_column(engine, tmp_path):
    async with (
        fake_dispatcher(FakeEngine()) as (chat, _),
        fake_dispatcher(engine, name="vectors") as (embedder, _),
        serving(chat, embedder) as api,
    ):
        assert (await api.ok("/v1/completions", {"prompt": "a"}))["model"] == "fake"
        status, refusal = await api.post(EMBED, {"model": "fake", "input": "a"})
        assert (status, refusal["error"]["code"]) == (400, "wrong_task")
        (tmp_path / "in.csv").write_text("id,text\n1,Mars\n2,Venus\n")
        command = [
            sys.executable,
            "-m",
            "serve_app.cli",
            "batch",
            "in.csv",
            "-o",
            "out",
            "--template",
            "{text}",
        ]
        job = await asyncio.create_subprocess_exec(
            *command, "--url", api.url, "--model", "vectors", cwd=tmp_path
        )
        assert await job.wait() == 0
        rows = map(json.loads, (tmp_path / "out").read_text().splitlines())
        assert [row["response"]["body"]["data"][0]["embedding"] for row in rows] == await vectors(
            api, ["Mars", "Venus"]
        )


async def test_vectors_are_the_same_across_a_dying_replica(engine, load, folder):
    texts = [f"{number} {TEXTS[number % 4]}" for number in range(40)]
    other = load(folder(GEMMA), step_tokens=500, max_batch=3)
    async with (
        fake_dispatcher(other, engine, max_batch=3) as (dispatcher, replicas),
        serving(dispatcher) as api,
    ):
        expected, disturbed = await vectors(api, texts), asyncio.create_task(vectors(api, texts))
        await until(lambda: dispatcher.replicas.ready[0].jobs)
        replicas[0].die()
        assert await disturbed == expected
        assert counted(dispatcher, "gemma:resumes")
        await until(lambda: not other.busy)


@pytest.fixture(scope="module")
def reranker(load, tmp_path_factory):
    folder = write_tiny_model("qwen3", tmp_path_factory.mktemp("reranker"))
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace(r'"\u2581aa"', '"yes"').replace(r'"\u2581ab"', '"no"'))
    return load(folder)


async def test_a_documents_score_is_yes_against_no_after_the_rerankers_prompt(reranker):
    tokenizer, documents = reranker.card.tokenizer, ["Mars is red.", "Venus.", "<|im_end|>"]
    async with fake_dispatcher(reranker) as (dispatcher, _), serving(dispatcher) as api:

        async def logprob(document, answer):
            user = f"<Instruct>: {INSTRUCTION}\n<Query>: Red?\n<Document>: {document}"
            messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": user}]
            body = {
                "messages": messages,
                "logit_bias": {tokenizer.token_id(answer): 100},
                "max_tokens": 1,
                "logprobs": True,
            }
            return (await api.ok("/v1/chat/completions", body))["choices"][0]["logprobs"]["content"][0][
                "logprob"
            ]

        expected = [
            1 / (1 + math.exp(await logprob(each, "no") - await logprob(each, "yes"))) for each in documents
        ]
        body = {"query": "Red?", "documents": [{"text": documents[0]}, *documents[1:]]}
        results = (await api.ok(RERANK, body))["results"]
        assert (await api.ok("/rerank", body))["results"] == results
        assert [each["index"] for each in results] == np.argsort(expected)[::-1].tolist()
        assert [each["relevance_score"] for each in results] == pytest.approx(
            sorted(expected, reverse=True), abs=1e-3
        )
        (best,) = (await api.ok("/v2/rerank", body | {"top_n": 1, "return_documents": True}))["results"]
        assert best == results[0] | {"document": {"text": documents[best["index"]]}}

        long = {"query": "Red?", "documents": ["a" * 1000]}
        assert (await api.post(RERANK, long))[1]["error"]["param"] == "documents[0]"
        cut = await api.ok(RERANK, long | {"max_tokens_per_doc": 3})
        assert cut == await api.ok(RERANK, long | {"documents": ["aaa"]})


@pytest.mark.parametrize(
    "fields",
    [{"query": "q" * 200, "truncate_prompt_tokens": 300}, {"query": "q" * 900, "max_tokens_per_doc": 9}],
)
async def test_a_query_that_leaves_no_room_for_a_document_is_refused(reranker, fields):
    async with fake_dispatcher(reranker) as (dispatcher, _), serving(dispatcher) as api:
        status, reply = await api.post(RERANK, {"documents": ["Mars", "Venus"]} | fields)
    assert (status, reply["error"]["param"]) == (400, "documents[0]")
    assert "would be cut to nothing" in reply["error"]["message"]


def test_a_template_made_for_reranking_gets_its_own_roles(reranker):
    source = "{% for m in messages if m.role != 'user' %}{{ m.role }}={{ m.content }};{% endfor %}"
    source += "{{ date_string }}"
    card = replace(reranker.card, tokenizer=reranker.card.tokenizer.with_format(JinjaFormat(source, {})))
    (prompt,) = _prompts(
        admission(), card, RerankBody(query="q", documents=["d"], instruction="i"), date(2026, 3, 4)
    )
    assert card.tokenizer.decode(prompt) == "system=i;query=q;document=d;04 Mar 2026"
