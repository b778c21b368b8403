"""The parts of a prompt that are not text."""

from typing import Literal, NamedTuple, get_args

from gemma_engine.types.audio import Clip
from gemma_engine.types.vision import UndecodedView, View

Sense = Literal["images", "audio"]  # each has a tower, and an option of the same name
SENSES: tuple[Sense, ...] = get_args(Sense)
Medium = View | UndecodedView | Clip  # what a tower makes a span of


class Span(NamedTuple):
    """A run of a prompt's positions that an encoder fills with soft tokens."""

    start: int
    stop: int
    digest: bytes  # of the encoder's input, which the request keeps apart, in `Request.media`

    def overlaps(self, start: int, stop: int) -> bool:
        return self.start < stop and start < self.stop
