"""Which image the tower works on between steps, and the soft tokens of those that it has finished."""

import time
from collections import OrderedDict
from collections.abc import Collection

import numpy as np

from gemma_engine.core.sequence import Sequence
from gemma_engine.execution.tower_runner import Encoding, TowerRunner
from gemma_engine.types import ImageSpan

_LEAST_SECONDS = 1e-6


class ImageEncoder:
    def __init__(self, runner: TowerRunner, kept_tokens: int) -> None:
        """Beyond those that are about to be read, it keeps that many soft tokens of earlier images."""
        self.soft_tokens: OrderedDict[bytes, np.ndarray] = OrderedDict()  # by digest, the latest used last
        self.views = 0  # that it has finished
        self._runner, self._kept_tokens = runner, kept_tokens
        self._current: tuple[bytes, Encoding] | None = None
        self._slice_seconds = float("inf")

    def work(self, running: Collection[Sequence], seconds: float) -> None:
        """For about so long, and one slice at least. One view at a time bounds the memory."""
        self._evict(running)
        if not (image := self._next(running)):
            self._current = None
            return
        if not self._current or self._current[0] != image.digest:
            self._current = image.digest, Encoding(self._runner, image)
            self._slice_seconds = float("inf")
        now = time.monotonic()
        deadline, finished = now + seconds, None
        while finished is None:
            # Half of what is left at a time, since the first and last passes are the quicker.
            slices, before = max(1, min(8, int((deadline - now) / self._slice_seconds / 2))), now
            finished, now = self._current[1].advance(slices), time.monotonic()
            self._slice_seconds = max(_LEAST_SECONDS, (now - before) / slices)
            if now + self._slice_seconds > deadline:
                break
        if finished is not None:
            self.soft_tokens[image.digest], self._current = finished, None
            self.views += 1

    def _next(self, running: Collection[Sequence]) -> ImageSpan | None:
        """Sequences of a tier take turns by views, so that one with dozens holds up no other for long."""
        awaited = [
            (each, image)
            for each in running
            if (image := each.awaited(self.soft_tokens)) and image.start <= each.computed
        ]
        begun = self._current and self._current[0]

        def turn(pair: tuple[Sequence, ImageSpan]) -> tuple[bool, bool, int]:
            sequence, image = pair
            return sequence.flex, image.digest != begun, sequence.images.index(image)

        return min(awaited, key=turn)[1] if awaited else None

    def _evict(self, running: Collection[Sequence]) -> None:
        unread = {image.digest for each in running for image in each.images if image.stop > each.computed}
        for digest in unread & self.soft_tokens.keys():
            self.soft_tokens.move_to_end(digest)
        spare = [digest for digest in self.soft_tokens if digest not in unread]
        tokens = sum(len(self.soft_tokens[digest]) for digest in spare)
        for digest in spare:
            if tokens > self._kept_tokens:
                tokens -= len(self.soft_tokens.pop(digest))
