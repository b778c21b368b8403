"""Recordings in chats, and transcriptions, through the official clients."""

import asyncio
import base64

import aiohttp
import numpy as np
import openai
import pytest

from gemma_engine import Engine
from tests.fake_engine import FakeEngine, counted, fake_dispatcher, until
from tests.recordings import RATE, audio_part, recorded, speech
from tests.serve_app.api.client import serving
from tests.tiny_hearing import CONFORMER

CHAT, TRANSCRIPTIONS = "/v1/chat/completions", "/v1/audio/transcriptions"
SHORT = recorded(speech(RATE))
# Speech, then more than a piece of silence, then other speech.
MEETING = recorded(np.concatenate([speech(20 * RATE), np.zeros(45 * RATE), speech(40 * RATE, 999)]), "flac")


@pytest.fixture(scope="module")
def load(hearing_model):
    return lambda: Engine.load(hearing_model(CONFORMER), max_batch=4, introspection=False)


@pytest.fixture(scope="module")
def engine(load):
    return load()


def asking(*parts, **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 6} | fields


def transcribe(api, file=MEETING, max_tokens=4, **fields):
    return api.openai.audio.transcriptions.create(
        model="fake", file=("any.wav", file), extra_body={"max_tokens": max_tokens}, **fields
    )


async def test_each_way_to_send_a_recording_makes_the_same_prompt(api):
    data = base64.b64encode(recorded(speech(RATE), "flac")).decode()
    first = await api.openai.chat.completions.create(model="fake", **asking(audio_part(SHORT), "Well?"))
    text = first.choices[0].message.content
    for part in (
        {"type": "audio_url", "audio_url": {"url": f"data:audio/flac;base64,{data}"}},
        {"type": "file", "file": {"file_data": data}},
    ):
        assert (await api.ok(CHAT, asking(part, "Well?")))["choices"][0]["message"]["content"] == text
    message = {"role": "user", "content": "Well?", "images": [data]}
    own = {"options": {"temperature": 0, "num_predict": 6}, "stream": False, "think": False}
    reply = await api.ok("/api/chat", {"messages": [message]} | own)
    assert (reply["message"]["content"], reply["prompt_eval_count"]) == (text, first.usage.prompt_tokens)
    assert (await api.get("/v1/models"))[1]["data"][0]["input_modalities"] == ["text", "image", "audio"]


async def test_a_long_recording_in_a_chat_is_heard_whole_or_refused(api):
    prompt = (await api.ok("/v1/chat/render", asking(audio_part(recorded(speech(35 * RATE))))))["prompt"]
    assert prompt.count("<|audio>") == 2 and 35 * 25 <= prompt.count("<|audio|>") < 35 * 25 + 2
    status, reply = await api.post(CHAT, asking(audio_part(MEETING)))
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


async def test_a_transcript_is_the_replies_to_its_pieces_and_silence_is_not_asked_about(api):
    verbose = await transcribe(api, response_format="verbose_json", language="de")
    times = [(segment.start, segment.end) for segment in verbose.segments]
    assert (verbose.duration, verbose.language, len(times)) == (105, "german", 3)
    assert times[0] == (0, 29.9) and times[1][0] == 59.8 and times[1][1] == times[2][0] and times[2][1] == 105

    asked = (
        "Transcribe the following speech segment in German into German text. "
        "Follow these specific instructions for formatting the answer:\n"
        "* Only output the transcription, with no newlines.\n"
        "* When transcribing numbers, write the digits, i.e. write 1.7 and not one point seven, "
        "and write 3 instead of three."
    )
    first = recorded(np.pad(speech(20 * RATE), (0, round(9.9 * RATE))))
    (choice,) = (await api.ok(CHAT, asking(asked, audio_part(first), max_tokens=4)))["choices"]
    words = choice["message"]["content"].split()
    assert verbose.segments[0].text == " ".join([*words, "[cut off before 00:00:29]"])
    assert verbose.text == " ".join(segment.text for segment in verbose.segments)
    assert verbose.finish_reason == "length"


async def test_every_format_has_the_same_words(api):
    text = (await transcribe(api)).text
    assert await transcribe(api, response_format="text") == f"{text}\n"
    *deltas, done = [event async for event in await transcribe(api, stream=True)]
    assert "".join(each.delta for each in deltas) == done.text == text
    cues = [cue.split("\n") for cue in (await transcribe(api, response_format="srt")).split("\n\n")[:-1]]
    assert cues[0][:2] == ["1", "00:00:00,000 --> 00:00:29,900"] and " ".join(cue[2] for cue in cues) == text
    vtt = await transcribe(api, response_format="vtt")
    assert vtt.startswith("WEBVTT\n\n00:00:00.000 --> 00:00:29.900\n")


async def test_a_transcript_is_the_same_across_a_dying_replica(engine, load):
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        expected = (await transcribe(api, max_tokens=30)).text
    engines = load(), engine
    async with fake_dispatcher(*engines, max_batch=2) as (dispatcher, replicas), serving(dispatcher) as api:
        disturbed = asyncio.create_task(transcribe(api, max_tokens=30))
        await until(lambda: engines[0].stats.encoded_spans)
        replicas[0].die()
        assert (await disturbed).text == expected
        assert counted(dispatcher, "gemma:resumes")
        await until(lambda: not any(each.busy for each in engines))


@pytest.mark.parametrize(
    ("file", "cause"),
    [(b"", "is empty"), (recorded(np.zeros(RATE)), "is silent"), (b"<html>", "is not WAV, MP3")],
    ids=range(3),
)
async def test_a_bad_recording_is_a_400_that_names_the_cause(api, file, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        await transcribe(api, file)
    status, reply = await api.post(CHAT, asking(audio_part(file)))
    assert status == 400 and cause in reply["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"timestamp_granularities": ["word", "segment"]}, "timestamp_granularities"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "cannot be streamed"),
    ],
)
async def test_what_a_transcript_cannot_have_is_refused(api, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        await transcribe(api, SHORT, **fields)


async def test_a_body_that_is_no_form_with_a_file_is_told_how_to_send_one(api):
    without_file = aiohttp.FormData({"file": "meeting.wav"}, default_to_multipart=True)
    for body in ({"json": {"file": "meeting.wav"}}, {"data": without_file}):
        async with api.http.post(TRANSCRIPTIONS, **body) as response:
            assert response.status == 400 and "curl -F file=@NAME" in await response.text()


async def test_a_model_that_cannot_hear_says_so():
    async with fake_dispatcher(FakeEngine()) as (dispatcher, _), serving(dispatcher) as api:
        status, reply = await api.post(CHAT, asking(audio_part(SHORT)))
        assert (status, reply["error"]["message"]) == (
            400,
            "this model takes no audio: it has no audio tower",
        )
        with pytest.raises(openai.BadRequestError, match="takes no audio"):
            await transcribe(api, SHORT)
