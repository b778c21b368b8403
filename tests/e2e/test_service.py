"""A real chat model on a real Ray Serve, through the `openai` client."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from gemma_engine.errors import ModelError
from gemma_engine.loading import fetch
from loadtest.drills.service import serve_replicas
from tests.e2e.server import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server():
    try:
        fetch(MODEL)
    except ModelError as error:
        pytest.skip(str(error))
    with Server("--model", MODEL, "--precision", "q8", "--max-batch", 4) as server:
        yield server
        assert server.stop(signal.SIGINT) == []


def complete(server, prompt="Once upon a time", **fields):
    return server.client.completions.create(model=MODEL, prompt=prompt, **fields)


def endless(server):
    stream = complete(server, max_tokens=8000, stream=True, extra_body={"ignore_eos": True})
    next(stream)
    return stream


def test_a_chat_is_answered_alike_streamed_or_not(server):
    fields = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 200}
    whole = server.client.chat.completions.create(**fields)
    [choice] = whole.choices
    assert "Paris" in choice.message.content and "<|im_end|>" not in choice.message.content
    assert choice.finish_reason == "stop"

    *chunks, last = server.client.chat.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_scoring_a_reply_gives_the_logprobs_that_it_was_generated_with(server):
    [made] = complete(server, "1, 2, 3,", max_tokens=6, temperature=0, logprobs=1).choices
    assert made.text == " 4, 5,"
    [scored] = complete(server, "1, 2, 3, 4, 5,", max_tokens=0, echo=True, logprobs=1).choices
    assert scored.logprobs.token_logprobs[-6:] == made.logprobs.token_logprobs


def test_a_seed_gives_the_same_text_alone_or_among_more_clients_than_can_run(server):
    def text(seed):
        return complete(server, max_tokens=12, temperature=1, seed=seed).choices[0].text

    with ThreadPoolExecutor(8) as clients:
        together = list(clients.map(text, range(8)))
    assert [text(0), text(7)] == [together[0], together[7]]
    assert len(set(together)) > 1


def test_a_late_short_request_finishes_before_an_earlier_long_one(server):
    with endless(server) as long:
        assert complete(server, max_tokens=2, temperature=0).choices[0].finish_reason == "length"
        assert next(long).choices[0].finish_reason is None


def test_clients_that_leave_free_their_places(server):
    with endless(server), endless(server), endless(server):
        for _ in range(3):  # each needs the one place that the one before it left
            endless(server).close()
        assert complete(server, max_tokens=1, timeout=60).usage.completion_tokens == 1


def test_bad_requests_are_refused_while_a_stream_goes_on(server):
    with endless(server) as stream:
        with pytest.raises(openai.BadRequestError, match="outside the vocabulary"):
            complete(server, [1, 49152])
        with pytest.raises(openai.BadRequestError, match="8192") as refusal:
            complete(server, "word " * 9000, stream=True)
        assert refusal.value.code == "context_length_exceeded"
        assert next(stream).choices[0].finish_reason is None


def test_the_lens_sees_a_steered_reply(server):
    steer = {"kind": "steer", "target": "ocean", "alpha": 0.2}
    extra = {"lens": {"layers": [29], "pinned": ["ocean"]}, "interventions": [steer]}
    [choice] = complete(server, max_tokens=3, temperature=0, extra_body=extra).choices
    assert choice.text == " ocean" * 3
    assert [column["layers"][0]["pinned"] for column in choice.lens] == [{"ocean": 0}] * 3


def test_only_the_replica_has_imported_jax(server):
    def has_jax(deployment):
        [process] = serve_replicas(server.process, deployment)
        return any("jaxlib" in region.path for region in process.memory_maps())

    complete(server, max_tokens=1)
    assert has_jax("model-")
    assert not has_jax("Router")
