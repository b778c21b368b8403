"""A recording, by FFmpeg, as pieces of one channel that are cut at pauses. Joined, they are all of it."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import BinaryIO

import av
import av.subtitles.codeccontext  # these two it would load only when it opens a file
import av.subtitles.stream
import numpy as np
from av.container import InputContainer

from serve_app.media.decoders import Frame, Refusal, run_confined

# Others, such as playlists, only name further files.
FORMATS = "wav,mp3,aac,mov,flac,ogg,matroska"
STATED_LENGTHS = ("mov", "flac")  # whose headers know their length; others guess it
MOST_BAD_PACKETS = 4  # of some 25 ms each. Editors leave one at either end of an MP3
PAUSE_S = 0.2
STEP_S = 0.02


def decode(file: BinaryIO, rate: int, piece_samples: int, most_seconds: int) -> Iterator[Frame]:
    too_long = Refusal(
        f"is longer than the limit of {most_seconds // 60} minutes: split it", "file_too_large"
    )
    if _seconds_in_packets(*_open(file)) > most_seconds + 1:
        raise too_long
    container, stream = _open(file)

    total = 0
    for piece in cut_at_pauses(_resampled(_frames(container, stream), rate), rate, piece_samples):
        if (total := total + len(piece)) > most_seconds * rate:
            raise too_long
        yield Frame({"peak": int(np.abs(piece, dtype=np.int32).max())}, piece.astype("<i2").tobytes())
    stated_s = float((stream.duration or 0) * (stream.time_base or 0))
    if container.format.name.startswith(STATED_LENGTHS) and total / rate < stated_s - 1:
        raise Refusal(f"is cut short: it ends after {total / rate:.0f} of its {stated_s:.0f} s")


def cut_at_pauses(runs: Iterator[np.ndarray], rate: int, longest: int) -> Iterator[np.ndarray]:
    waiting: list[np.ndarray] = []
    count = 0
    for run in runs:
        waiting.append(run)
        count += len(run)
        while count > longest:
            samples = np.concatenate(waiting)
            cut = _quietest(samples[:longest], rate)
            yield samples[:cut]
            waiting = [samples[cut:]]
            count -= cut
    if count:
        yield np.concatenate(waiting)


def _quietest(samples: np.ndarray, rate: int) -> int:
    """The middle of the quietest moment in their second half, and of equal ones the last."""
    step, steps_in_pause = round(STEP_S * rate), round(PAUSE_S / STEP_S)
    start = len(samples) // 2
    steps = samples[start:][: (len(samples) - start) // step * step].reshape(-1, step).astype(np.int64)
    loudness = np.convolve(np.square(steps).sum(axis=1), np.ones(steps_in_pause, np.int64), "valid")
    first = len(loudness) - 1 - int(loudness[::-1].argmin())
    return start + (first + steps_in_pause // 2) * step


def _open(file: BinaryIO) -> tuple[InputContainer, av.AudioStream]:
    file.seek(0)
    try:
        container = av.open(file, "r", container_options={"format_whitelist": FORMATS})
    except av.FFmpegError:
        raise Refusal("is damaged, or is not WAV, MP3, M4A, FLAC, Ogg or WebM") from None
    if not isinstance(stream := container.streams.best("audio"), av.AudioStream):
        raise Refusal("has no sound track")
    return container, stream


def _seconds_in_packets(container: InputContainer, stream: av.AudioStream) -> float:
    """Many times quicker than decoding them, which will find any damage."""
    ticks = 0
    with container, suppress(av.FFmpegError):
        time_base = float(stream.time_base or 0)
        for packet in container.demux(stream):
            ticks += packet.duration or 0
    return ticks * time_base


def _frames(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    seconds = 0.0
    bad_packets = 0
    try:
        for packet in container.demux(stream):
            try:
                for frame in packet.decode():
                    assert isinstance(frame, av.AudioFrame)
                    seconds += frame.samples / frame.sample_rate
                    yield frame
            except av.InvalidDataError:
                if (bad_packets := bad_packets + 1) > MOST_BAD_PACKETS:
                    raise
    except av.FFmpegError:
        raise Refusal(f"is damaged after {seconds:.0f} s") from None


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[np.ndarray]:
    """Recordings that were joined may change their rate or channels on the way."""
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("s16", "mono", rate)
        for frame in chain(alike, [None]):
            yield from (each.to_ndarray()[0] for each in resampler.resample(frame))


if __name__ == "__main__":
    # FFmpeg's vector code rounds differently on each kind of CPU, and routers may differ in theirs.
    ctypes.CDLL(av._core.__file__).av_force_cpu_flags(0)
    run_confined(decode)
