"""The spans of one sequence, between the encoder that fills them and the step that reads them."""

from collections.abc import Iterable, Mapping

import numpy as np

from gemma_engine.types import Medium, Request, SoftRun, Span

EncodedSpans = Mapping[bytes, np.ndarray]  # the soft tokens of each that is finished, by its digest


class SpanInputs:
    def __init__(self, spans: Iterable[Span], request: Request, soft_tokens: EncodedSpans) -> None:
        self._soft_tokens = soft_tokens
        # In order.
        self.media: dict[Span, Medium] = {request.scoped(span): request.media[span.digest] for span in spans}

    def next_unencoded(self, position: int) -> Span | None:
        """The first that a sequence would have to wait for, if it went on from there."""
        ahead = (span for span in self.media if span.stop > position)
        return next((span for span in ahead if span.digest not in self._soft_tokens), None)

    def soft_runs(self, start: int, end: int) -> tuple[SoftRun, ...]:
        runs = []
        for span in self.media:
            if span.overlaps(start, end):
                positions = range(max(start, span.start), min(end, span.stop))
                values = self._soft_tokens[span.digest][positions.start - span.start :]
                runs.append(SoftRun(positions, values[: len(positions)]))
        return tuple(runs)
