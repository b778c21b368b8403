"""Each kind of audio tower against transformers, and what the engine promises about clips."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from gemma_engine import Engine
from gemma_engine.chat_prompt import encode_chat
from gemma_engine.errors import RequestError
from gemma_engine.models.gemma4.spectrogram import spectrogram
from gemma_engine.ops.reference import ReferenceOps
from gemma_engine.text import ChatOptions, Message
from gemma_engine.text.chat import AUDIO
from gemma_engine.text.template import JinjaFormat
from gemma_engine.types import Clip, Request, Sound, Watch
from tests.gemma_engine.running import GREEDY, answer, drain, errors_against, run
from tests.goldens import load_golden
from tests.recordings import speech
from tests.tiny_hearing import AUDIO_MARKERS, CONFORMER, HEARING_MODELS, chats

OPTIONS = {"images": False, "introspection": False, "bf16_dots": False}


@pytest.fixture(scope="module")
def engine_for(hearing_model):
    return functools.cache(
        lambda name: Engine.load(hearing_model(name), step_tokens=23, max_batch=4, **OPTIONS)
    )


def prompt_for(card, parts):
    text = "".join(part if isinstance(part, str) else AUDIO for part in parts)
    sounds = [Sound((Clip(part.tobytes()),)) for part in parts if not isinstance(part, str)]
    return encode_chat(card, [Message("user", text)], sounds, ChatOptions())


def golden_prompt(engine, templates, name, chat):
    template = JinjaFormat(templates["gemma4"], {"bos_token": "<bos>"})
    card = replace(engine.card, tokenizer=engine.card.tokenizer.with_format(template))
    golden = load_golden("audio")[name][chat]
    prompt = prompt_for(card, chats()[chat])
    assert list(prompt.tokens) == [token for token, count in golden["prompt"] for _ in range(count)]
    return golden, prompt


def ask(engine, *parts, id="a"):
    tokens, spans, media = prompt_for(engine.card, parts)
    return Request(id, tokens, 4, GREEDY, ignore_eos=True, logprobs=2, spans=spans, media=media)


def test_the_spectrogram_matches_transformers():
    samples = np.pad(speech(32_161), (160, 159)) / np.float32(32768)
    ours = spectrogram(ReferenceOps(), samples)
    for frame, expected in load_golden("audio")["spectrogram"].items():
        np.testing.assert_allclose(ours[int(frame)], expected, atol=1e-3)


@pytest.mark.parametrize("chat", chats())
@pytest.mark.parametrize("name", HEARING_MODELS)
def test_soft_tokens_and_logprobs_match_transformers(engine_for, templates, name, chat):
    engine = engine_for(name)
    golden, prompt = golden_prompt(engine, templates, name, chat)
    encodings = [engine._encoder._towers.begin(prompt.media[span.digest]) for span in prompt.spans]
    soft_tokens = np.concatenate([each.advance(99) for each in encodings])
    np.testing.assert_allclose(soft_tokens.mean(0), golden["soft_tokens"]["mean"], atol=2e-3)
    np.testing.assert_allclose(soft_tokens[-1], golden["soft_tokens"]["last"], atol=2e-3)
    assert errors_against(golden, engine, prompt).max() < 0.01


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        pytest.param({"ops": "reference"}, 0.01, marks=pytest.mark.slow),
        ({"precision": "q8", "bf16_dots": True}, 0.3),
    ],
)
def test_so_do_the_reference_ops_and_eight_bits(hearing_model, templates, options, bound):
    engine = Engine.load(hearing_model(CONFORMER), max_batch=1, step_tokens=16, **OPTIONS | options)
    golden, prompt = golden_prompt(engine, templates, CONFORMER, "two")
    assert errors_against(golden, engine, prompt).max() < bound


@pytest.mark.parametrize("name", HEARING_MODELS)
def test_clips_of_different_lengths_get_the_same_bits_together_and_are_encoded_once(engine_for, name):
    engine = engine_for(name)
    requests = [ask(engine, "So?", speech(length, start=7), id=str(length)) for length in (9000, 40_000)]
    alone = [answer(run(engine, replace(each, cache_scope=b"alone"))[0]) for each in requests]
    before = engine.stats.encoded_spans
    assert list(map(answer, run(engine, *requests))) == alone
    run(engine, ask(engine, "Now this:", speech(9000, start=7)))
    assert engine.stats.encoded_spans - before == 2

    (other := speech(40_000, start=7).copy())[0] += 999
    (different,) = run(engine, ask(engine, "So?", other))
    assert different.cached_tokens <= requests[1].spans[0].start and answer(different) != alone[1]


def test_a_stream_goes_on_between_a_clips_slices(hearing_model, engine_for):
    engine = Engine.load(
        hearing_model(CONFORMER), token_gap_ms=1, max_batch=4, **OPTIONS | {"introspection": True}
    )
    engine._seconds_for_encoding = lambda: 0  # one slice between steps
    request = ask(engine, speech(20_000))
    engine.add(Request("stream", (2, 5), 60, ignore_eos=True, watch=Watch((0,), 1)))  # which drafts nothing
    engine.add(request)
    for _ in range(4):  # of five slices
        assert [event.request_id for event in engine.step()] == ["stream"]
        assert engine.stats.encoded_spans == 0
    assert answer(drain(engine)["a"]) == answer(run(engine_for(CONFORMER), request)[0])


def test_typed_markers_are_text(engine_for):
    typed = "".join(AUDIO_MARKERS.values())
    prompt = prompt_for(engine_for(CONFORMER).card, [typed, speech(6400), typed])
    assert sum(token in AUDIO_MARKERS for token in prompt.tokens) == 10 + 2


@pytest.mark.parametrize("data", [b"", bytes(12_801), bytes(20_000), bytes(1_000_000)], ids=len)
def test_a_clip_that_does_not_fill_its_span_is_refused(engine_for, data):
    request = ask(engine_for(CONFORMER), speech(6400))
    with pytest.raises(RequestError, match="the tower makes no"):
        engine_for(CONFORMER).add(replace(request, media={request.spans[0].digest: Clip(data)}))
