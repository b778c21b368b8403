"""Speech for tests, the files that hold it, and the parts of messages that carry those."""

import base64
import functools
import io

import av
import numpy as np

from tests.goldens import FOLDER

RATE = 16_000
SPEECH = FOLDER / "speech.flac"
FORMATS = {  # by suffix: FFmpeg's names of the container and the codec
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "m4a": ("ipod", "aac"),
    "ogg": ("ogg", "libopus"),
    "webm": ("webm", "libopus"),
}


def samples_of(file):
    """One channel of int16, at `RATE`."""
    resampler = av.AudioResampler("s16", "mono", RATE)
    with av.open(file) as container:
        frames = [each for frame in [*container.decode(audio=0), None] for each in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


@functools.cache
def speech(length, start=0):
    """So many samples of a sentence from espeak-ng, said again and again."""
    return np.resize(samples_of(SPEECH), start + length)[start:]


def recorded(samples, suffix="wav", rate=RATE, layout="mono"):
    container_name, codec = FORMATS[suffix]
    frame = av.AudioFrame.from_ndarray(np.int16(samples)[None], "s16", "mono")
    frame.sample_rate = RATE
    frame.pts = 0
    with av.open(file := io.BytesIO(), "w", container_name) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def audio_part(file):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"}}
