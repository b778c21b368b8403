"""The parts of a prompt that are not text."""

from typing import NamedTuple


class Span(NamedTuple):
    """A run of a prompt's positions that an encoder fills with soft tokens."""

    start: int
    stop: int
    digest: bytes  # of the encoder's input, which the request keeps apart, in `Request.media`

    def overlaps(self, start: int, stop: int) -> bool:
        return self.start < stop and start < self.stop
