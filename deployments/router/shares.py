"""Memory that owners share, so that no owner can take the last of it."""

from collections import Counter
from collections.abc import Hashable


class Shares:
    """An owner may hold only so many times what is left free: its greed. With 3, a lone one gets 3/4.

    The more owners press, the less each gets, and one that holds nothing always finds some room.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self._held: Counter[Hashable] = Counter()

    def fits(self, owner: Hashable, size: int, greed: int) -> bool:
        return self._held[owner] + size <= greed * (self.limit - self.total - size)

    def add(self, owner: Hashable, size: int) -> None:
        """A negative size gives back."""
        self._held[owner] += size
        self.total += size
