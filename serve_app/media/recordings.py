"""A recording, as the clips that a model hears."""

from collections.abc import Callable
from typing import NamedTuple

from gemma_engine.types import Clip
from gemma_engine.types.audio import CLIP_SAMPLES, SAMPLE_RATE
from serve_app.media.sandbox import MediaError, decode

MAX_UPLOAD_BYTES = 256 << 20  # of a recording that is to be transcribed
SHORTEST_S = 0.1
SILENT_PEAK = 8  # of 32,768: dither, and below any microphone's own noise


class Piece(NamedTuple):
    first_sample: int
    clip: Clip
    is_silent: bool

    @property
    def start_s(self) -> float:
        return self.first_sample / SAMPLE_RATE

    @property
    def end_s(self) -> float:
        return (self.first_sample + self.clip.size) / SAMPLE_RATE


def read_recording(data: bytes | memoryview, most_minutes: int, hold: Callable[[int], None]) -> list[Piece]:
    """`hold` is told the bytes of each piece, and may raise to stop the work."""
    pieces = []
    count = 0
    limits = {"piece_samples": CLIP_SAMPLES, "most_seconds": 60 * most_minutes}
    for fields, samples in decode("audio", data, rate=SAMPLE_RATE, **limits):
        hold(len(samples))
        pieces.append(Piece(count, Clip(samples), fields["peak"] <= SILENT_PEAK))
        count += pieces[-1].clip.size
    if count < SHORTEST_S * SAMPLE_RATE:
        raise MediaError(f"is shorter than {SHORTEST_S} s")
    if all(piece.is_silent for piece in pieces):
        raise MediaError("is silent from start to end")
    return pieces
