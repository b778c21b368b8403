"""One run of tokens that the scheduler holds, and what computing it costs."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from gemma_engine.cache.prefix import CachedTokens
from gemma_engine.types import ImageSpan, SequenceId


class Surcharge(NamedTuple):
    """From `start` on, each position whose output is wanted counts as this many more tokens."""

    start: int = 0
    tokens: int = 0
    always: int = 0  # and every position as this many more


class Sequence(CachedTokens):
    def __init__(
        self,
        id: SequenceId,
        tokens: Iterable[int],
        output_from: int,
        priority: int = 0,
        scope: bytes | None = b"",
        surcharge: Surcharge = Surcharge(),
        flex: bool = False,
        blocks: tuple[range, ...] = (),
        images: tuple[ImageSpan, ...] = (),
    ) -> None:
        super().__init__(tokens, output_from, scope, images)
        self.id = id
        self.priority, self.flex = priority, flex
        self.blocks = blocks  # each is computed in one step
        self._surcharge = surcharge

    @property
    def is_decoding(self) -> bool:
        return self.computed == len(self.tokens) - 1

    def cost(self, end: int) -> int:
        """Of computing it that far, in tokens."""
        return (end - self.computed) * (1 + self._surcharge.always) + max(
            0, end - self._surcharged_from
        ) * self._surcharge.tokens

    def reach(self, budget: int) -> int:
        """How far that budget takes it. It may overspend by one position or block, so that any can run."""
        plain, each = self._surcharged_from - self.computed, 1 + self._surcharge.always
        dearer = max(1, (budget - plain * each) // (each + self._surcharge.tokens))
        end = self.computed + min(-(-budget // each), plain + dearer)
        cut = next((block for block in self.blocks if block.start < end < block.stop), None)
        return end if cut is None else cut.start if cut.start > self.computed else cut.stop

    def awaited(self, encoded: Container[bytes]) -> ImageSpan | None:
        """Its next image that is not among those digests. It can be computed only up to there."""
        return next(
            (each for each in self.images if each.stop > self.computed and each.digest not in encoded), None
        )

    @property
    def _surcharged_from(self) -> int:
        return max(self.computed, self.output_from, self._surcharge.start)
