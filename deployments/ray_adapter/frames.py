"""Serve's gRPC transport refuses messages over 4 MiB. Batches, pictures and events can be larger."""

import pickle
from typing import Any

FRAME_BYTES = 1 << 20

Frame = tuple[bytes, bool]  # a part of a pickle, and whether it is the last


def to_frames(message: list[Any]) -> list[Frame]:
    data = pickle.dumps(message)
    starts = range(0, len(data), FRAME_BYTES)
    return [(data[start : start + FRAME_BYTES], start == starts[-1]) for start in starts]


class FrameReader:
    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def read(self, frame: Frame) -> list[Any] | None:
        """The message, if this frame ends it."""
        part, is_last = frame
        self._parts.append(part)
        if not is_last:
            return None
        parts = self._parts
        self._parts = []
        return pickle.loads(b"".join(parts))
