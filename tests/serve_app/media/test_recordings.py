"""From a file of sound to clips, with nothing lost."""

import io

import av
import numpy as np
import pytest

from serve_app.media.kinds import kind_of
from serve_app.media.recordings import read_recording
from serve_app.media.sandbox import MediaError
from tests.pictures import blobs, saved
from tests.recordings import FORMATS, RATE, SPEECH, recorded, speech

SPOKEN = speech(3 * RATE)


def read(file, most_minutes=5):
    return read_recording(file, most_minutes, lambda _: None)


def joined(pieces):
    return np.frombuffer(b"".join(piece.clip.data for piece in pieces), np.int16)


@pytest.mark.parametrize("suffix", FORMATS)
def test_each_format_in_stereo_at_another_rate_is_the_same_speech(suffix):
    file = recorded(SPOKEN, suffix, 48_000, "stereo")
    heard = joined(read(file))
    assert kind_of(file) == "recording"
    assert 0 <= len(heard) - len(SPOKEN) < 0.03 * RATE  # an encoder fills its last frame
    assert np.corrcoef(heard[: len(SPOKEN)], SPOKEN)[0, 1] > 0.95


def test_a_long_recording_is_cut_in_its_pauses_and_every_sample_is_kept():
    samples = np.random.RandomState(0).randint(-9000, 9000, 110 * RATE).astype(np.int16)
    for start, end in ((5, 5.5), (21, 21.2), (45, 80.2), (100, 100.2)):
        samples[int(start * RATE) : int(end * RATE)] = 0
    pieces = read(recorded(samples))
    assert np.array_equal(joined(pieces), samples)
    assert [piece.end_s for piece in pieces] == pytest.approx([21.1, 51, 80.1, 110])
    assert [piece.is_silent for piece in pieces] == [False, False, True, False]


def test_the_end_of_a_recording_is_never_too_short_for_a_token():
    fading = np.linspace(9000, 0, 30 * RATE + 1) * np.resize([1, -1], 30 * RATE + 1)
    assert min(piece.clip.size for piece in read(recorded(fading))) >= 0.1 * RATE


def test_mp3s_that_were_joined_are_heard_whole():
    file = recorded(SPOKEN, "mp3", 44_100, "stereo") + recorded(SPOKEN, "mp3", 44_100, "stereo")
    assert len(joined(read(file))) == pytest.approx(2 * len(SPOKEN), abs=0.2 * RATE)


def test_a_wav_that_was_written_to_a_pipe_is_heard_whole():
    file = bytearray(recorded(SPOKEN))
    for size_at in (4, file.index(b"data") + 4):
        file[size_at : size_at + 4] = b"\xff" * 4
    assert np.array_equal(joined(read(file)), SPOKEN)


def test_a_video_gives_its_sound_track():
    with av.open(file := io.BytesIO(), "w", "mp4") as container, av.open(SPEECH) as source:
        pictures = container.add_stream("mpeg4", 1, width=16, height=16)
        sound = container.add_stream("aac", RATE)
        container.mux([*pictures.encode(av.VideoFrame.from_image(blobs(0, 16, 16))), *pictures.encode(None)])
        for frame in [*source.decode(audio=0), None]:
            container.mux(sound.encode(frame))
    assert np.corrcoef(joined(read(file.getvalue()))[: len(SPOKEN)], SPOKEN)[0, 1] > 0.95


def halved(file):
    return file[: len(file) // 2]


BAD_FILES = {
    "is empty": lambda: b"",
    "is silent from start to end": lambda: recorded(np.zeros(RATE), "mp3"),
    "is shorter than 0.1 s": lambda: recorded(SPOKEN[:99]),
    "is longer than the limit of 1 min": lambda: recorded(speech(61 * RATE)),
    "is cut short|is damaged after": lambda: halved(recorded(speech(9 * RATE), "flac")),
    "is damaged, or is not WAV": lambda: halved(recorded(SPOKEN, "m4a")),
    "or is not WAV": lambda: saved(blobs(0, 9, 9)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_what_cannot_be_heard_is_named(cause):
    with pytest.raises(MediaError, match=cause):
        read(BAD_FILES[cause](), most_minutes=1)


@pytest.mark.parametrize("suffix", FORMATS)
def test_one_that_is_too_long_is_refused_before_any_of_it_is_decoded(suffix):
    held = []
    with pytest.raises(MediaError, match="is longer than the limit"):
        read_recording(recorded(speech(63 * RATE), suffix), 1, held.append)
    assert not held


def test_a_playlist_is_not_followed(tmp_path):
    (private := tmp_path / "private.wav").write_bytes(recorded(SPOKEN))
    with pytest.raises(MediaError, match="or is not WAV"):
        read(f"ffconcat version 1.0\nfile '{private}'\n".encode())
