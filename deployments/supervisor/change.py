"""A new lineup on its way in, and how it shares the nodes with the old one meanwhile."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from deployments.lineup import Generation, Lineup


class Overlap(Enum):
    """Of the models that come with those that go. The first that there is room for is chosen."""

    WHOLE = "the new replicas start beside the old"
    HALF = "half of the old replicas make room for the new"
    NONE = "there is no room for both, so new requests wait while the old replicas finish"


@dataclass
class Change:
    old: Lineup
    new: Lineup
    overlap: Overlap = Overlap.WHOLE
    usable_at: float | None = None  # when each model that comes first had a replica

    @property
    def coming(self) -> list[Generation]:
        """Those that must start before they are sent requests."""
        new = (each for each in self.new.generations.values() if each.id not in self.old.generations)
        return [each for each in new if not each.model.on_demand]

    def reduced_replicas(self, generation: Generation) -> int | None:
        """None unless it must do with fewer than its settings ask."""
        if self.overlap != Overlap.HALF or generation.model.on_demand:
            return None
        if generation.id not in self.new.generations:
            return math.ceil(generation.model.replicas / 2)
        if generation.id not in self.old.generations:
            return max(1, generation.model.replicas // 2)
        return None

    def side_by_side(self) -> Iterator[Generation]:
        """All that run while the two overlap."""
        yield from self.old.generations.values()
        yield from self.coming
