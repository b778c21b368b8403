"""Sound as the engine takes it, and the shape of the tower that turns it into soft tokens."""

import hashlib
from dataclasses import dataclass, field

SAMPLE_RATE = 16_000
SAMPLES_PER_TOKEN = 640
CLIP_TOKENS = 750  # at most: Gemma 4 was trained on 30 s
CLIP_SAMPLES = CLIP_TOKENS * SAMPLES_PER_TOKEN


@dataclass(frozen=True)
class AudioConfig:
    kind: str  # GGUF's name for it
    num_layers: int
    width: int
    heads: int
    final_width: int  # of what is projected to the decoder's
    output_width: int
    norm_eps: float = 1e-6
    clamps: bool = False  # what goes into and comes out of each matrix


@dataclass(frozen=True)
class Clip:
    """A recording, or a part of one, as the tower takes it. It fills one span."""

    data: bytes = field(repr=False)  # one channel of little-endian int16

    @property
    def size(self) -> int:
        """In samples."""
        return len(self.data) // 2

    def digest(self) -> bytes:
        digest = hashlib.sha256(b"clip")
        digest.update(self.data)
        return digest.digest()


@dataclass(frozen=True)
class Sound:
    """One recording in a prompt."""

    clips: tuple[Clip, ...]
