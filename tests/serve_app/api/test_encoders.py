"""BERT and XLM-RoBERTa against sentence-transformers, through the API."""

import asyncio
import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest

from gemma_engine import Engine, ModelError
from gemma_engine.loading import open_checkpoint
from gemma_engine.loading.formats.gguf_file import read_gguf
from gemma_engine.text import tokenizer_from_gguf
from gemma_engine.text.markup import Markup
from tests import tiny_encoders as encoders
from tests.conversions import hf_tensors
from tests.fake_engine import FakeEngine, counted, fake_dispatcher, until
from tests.goldens import load_golden
from tests.serve_app.api.client import serving
from tests.tiny_encoders import PASSAGES, QUERY, write_encoder_gguf, write_tiny_encoder
from tests.tiny_models import write_bf16_safetensors

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(name, format="hf", **options):
        if "/" in name:
            return Engine.load(name, **options)
        source = write_tiny_encoder(name, tmp_path_factory.mktemp(name))
        if format == "gguf":
            source = write_encoder_gguf(name, source, source / "m.gguf")
        return Engine.load(source, step_tokens=48, bf16_dots=False, **options)

    return load


async def vectors(api, texts):
    return [each["embedding"] for each in (await api.ok(EMBED, {"input": texts} | CUT))["data"]]


async def scores(api, documents, query=QUERY, **fields):
    results = (await api.ok(RERANK, {"query": query, "documents": documents} | CUT | fields))["results"]
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        *((name, "hf", {}) for name in encoders.TRAINED_EMBEDDERS),
        *((name, format, {}) for name in encoders.TINY_EMBEDDERS for format in ("hf", "gguf")),
        ("xlm-roberta", "hf", {"ops": "reference"}),
    ],
)
async def test_vectors_match_and_have_the_same_bits_in_any_batch(load, name, format, options):
    texts = [QUERY, *PASSAGES]
    async with fake_dispatcher(load(name, format, **options)) as (dispatcher, _), serving(dispatcher) as api:
        together = await vectors(api, texts)
        assert options or together == [(await vectors(api, text))[0] for text in texts]
    ours, theirs = np.array(together), np.array(load_golden("encoders")[name])
    assert (ours * theirs).sum(axis=1).min() > (0.9999 if "/" in name else 0.99999)
    assert np.argsort(ours @ ours[0]).tolist() == np.argsort(theirs @ theirs[0]).tolist()


@pytest.mark.parametrize(
    ("name", "format", "bound"),
    [
        (encoders.TRAINED_RERANKER, "hf", 0.05),
        *((name, "hf", 0.003) for name in encoders.TINY_RERANKERS),
        ("xlm-roberta-reranker", "gguf", 0.003),
    ],
)
async def test_scores_match_and_have_the_same_bits_in_any_batch(load, name, format, bound):
    async with fake_dispatcher(load(name, format)) as (dispatcher, _), serving(dispatcher) as api:
        together = await scores(api, PASSAGES)
        assert together == [(await scores(api, [passage]))[0] for passage in PASSAGES]
    ours, theirs = -np.log(1 / np.array(together) - 1), load_golden("encoders")[name]
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound)
    assert np.argsort(ours).tolist() == np.argsort(theirs).tolist()


async def test_a_typed_separator_is_text_and_spaces_take_no_room(load):
    async with fake_dispatcher(load("bert-reranker")) as (dispatcher, _), serving(dispatcher) as api:
        assert await scores(api, ["a [SEP] b"], "q [SEP] r") == await scores(
            api, ["a [ sep ] b"], "q [ sep ] r"
        )
        assert await scores(api, [("red" + " " * 60) * 50]) == await scores(api, ["red " * 50])
        assert await scores(api, ["the red planet"], max_tokens_per_doc=2) == await scores(api, ["the red"])


async def test_each_route_finds_its_own_model_and_names_a_wrong_one(load):
    async with (
        fake_dispatcher(FakeEngine()) as (chat, _),
        fake_dispatcher(load("bert"), name="embedder") as (embedder, _),
        fake_dispatcher(load("bert-reranker"), name="reranker") as (reranker, _),
        serving(chat, embedder, reranker) as api,
    ):
        bodies = {
            "fake": ("/v1/completions", {"prompt": "a"}),
            "embedder": (EMBED, {"input": "a"}),
            "reranker": (RERANK, {"query": "a", "documents": ["b"]}),
        }
        assert [(await api.ok(*each))["model"] for each in bodies.values()] == list(bodies)
        for route, body in (bodies["fake"], bodies["embedder"]):
            status, refusal = await api.post(route, body | {"model": "reranker"})
            assert status == 400 and "use /v1/rerank" in refusal["error"]["message"]
        status, refusal = await api.post(RERANK, bodies["reranker"][1] | {"instruction": "Be strict."})
        assert (status, refusal["error"]["param"]) == (400, "instruction")


async def test_scores_are_the_same_across_a_dying_replica(load):
    documents = [f"{number} {PASSAGES[number % 6]}" for number in range(40)]
    engines = load("bert-reranker", max_batch=3), load("bert-reranker")
    async with fake_dispatcher(*engines, max_batch=3) as (dispatcher, replicas), serving(dispatcher) as api:
        expected, disturbed = await scores(api, documents), asyncio.create_task(scores(api, documents))
        await until(lambda: dispatcher.replicas.ready[0].jobs)
        replicas[0].die()
        assert await disturbed == expected
        assert counted(dispatcher, "gemma:resumes")
        await until(lambda: not engines[0].busy)


def test_a_bert_reranker_whose_pooler_was_dropped_is_refused(tmp_path):
    file = write_encoder_gguf(
        "bert-reranker", write_tiny_encoder("bert-reranker", tmp_path), tmp_path / "m.gguf"
    )
    with pytest.raises(ModelError, match="lacks a layer of its classifier"):
        open_checkpoint(str(file))


def test_a_classifier_with_several_labels_is_refused(tmp_path):
    tensors = hf_tensors(write_tiny_encoder("bert-reranker", tmp_path))
    tensors |= {"classifier.weight": np.ones((3, encoders.WIDTH)), "classifier.bias": np.ones(3)}
    write_bf16_safetensors(tmp_path / "model.safetensors", tensors)
    with pytest.raises(ModelError, match="a classifier with 3 labels"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "relative_key positions"),
        ({"hidden_act": "relu"}, "'relu'"),
    ],
)
def test_what_would_give_other_vectors_is_refused(tmp_path, change, message):
    file = write_tiny_encoder("bert", tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        open_checkpoint(str(tmp_path))


def test_bges_vocabulary_in_gguf_splits_text_as_llama_cpp_does():
    if not (folder := os.environ.get("GEMMA_SERVE_TEST_VOCABULARIES")):
        pytest.skip("GEMMA_SERVE_TEST_VOCABULARIES does not name llama.cpp's models folder")
    file = Path(folder, "ggml-vocab-bert-bge.gguf")
    tokenizer = tokenizer_from_gguf(read_gguf([file])[0], Markup())
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    assert list(map(tokenizer.encode, texts)) == expected
