"""Recordings for benchmarks and drills, to which only the length matters."""

import io
import random
import wave

from gemma_engine.types.audio import SAMPLE_RATE


def noise(seconds: int, seed: int | None = None) -> bytes:
    """A WAV file. With no seed it is always new, and so in no cache."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setnchannels(1)
        sound.setsampwidth(2)
        sound.setframerate(SAMPLE_RATE)
        sound.writeframes(random.Random(seed).randbytes(2 * SAMPLE_RATE * seconds))
    return file.getvalue()
