"""Which of the models on demand are awake."""

import logging
from collections.abc import Mapping, Sequence

from deployments.lineup import Generation
from deployments.supervisor.reports import Reports
from deployments.supervisor.room import Counts, Node, fits

logger = logging.getLogger(__name__)

FAULT_S = 10.0  # for which a model that failed to wake refuses requests, before it is tried again


class OnDemand:
    def __init__(self, awake: set[str], reports: Reports) -> None:
        """It keeps `awake` up to date. That, like all here, goes by the generations' ids."""
        self._awake = awake
        self._reports = reports
        self._waiting_since: dict[str, float] = {}
        self._faults: dict[str, tuple[str, float]] = {}  # and until when

    @property
    def faults(self) -> dict[str, str]:
        return {id: fault for id, (fault, _) in self._faults.items()}

    def waits_for_room(self, generation_id: str) -> bool:
        return generation_id in self._waiting_since

    def is_busy(self, generation: Generation) -> bool:
        return generation.id in self._awake and bool(self._reports.load(generation.id).requests)

    def rest(self, generations: Sequence[Generation], failures: Mapping[str, str], now: float) -> None:
        """Those that have been idle for their time, or cannot start."""
        self._faults = {id: fault for id, fault in self._faults.items() if fault[1] > now}
        for generation in self._idlest_first(generations):
            idle_s = self._reports.load(generation.id).idle_s
            if fault := failures.get(generation.id):
                self._faults[generation.id] = fault, now + FAULT_S
                self._awake.remove(generation.id)
                logger.error("%s cannot wake. %s", generation.name, fault)
            elif not self.is_busy(generation) and idle_s >= generation.model.idle_s:
                self._awake.remove(generation.id)
                logger.info("%s goes to sleep, after %.0f s without a request.", generation.name, idle_s)

    def wake(
        self, generations: Sequence[Generation], others: Counts, nodes: Sequence[Node], now: float
    ) -> None:
        """In the order in which they were asked for, but one that must wait holds up no other.

        The `others` are not on demand, and get their room first.
        """
        self._make_room(generations, others, nodes)
        asleep = {each.id: each for each in generations if each.id not in self._awake}
        asked_for = (id for id in asleep if self._reports.load(id).requests and id not in self._faults)
        waiting_since = {id: self._waiting_since.get(id, now) for id in asked_for}
        for id in sorted(waiting_since, key=waiting_since.__getitem__):
            generation = asleep[id]
            if self._make_room(generations, [*others, (generation, generation.model.replicas)], nodes):
                self._awake.add(id)
                del waiting_since[id]
                logger.info("%s wakes.", generation.name)
            elif not self.waits_for_room(id):
                busy = ", ".join(each.name for each in generations if self.is_busy(each))
                logger.info("%s waits for room, which is held by %s.", generation.name, busy)
        self._waiting_since = waiting_since

    def _make_room(self, generations: Sequence[Generation], needed: Counts, nodes: Sequence[Node]) -> bool:
        """Rests idle models until what is `needed` fits. False if it would take the room of a busy one."""
        awake = self._idlest_first(generations)
        busy = [each for each in awake if self.is_busy(each)]
        idle = [each for each in awake if not self.is_busy(each)]

        def fits_beside(staying: list[Generation]) -> bool:
            return fits(nodes, [*needed, *((each, self._reports.num_replicas(each)) for each in staying)])

        if busy and not fits_beside(busy):
            return False
        while idle and not fits_beside(busy + idle):
            generation = idle.pop(0)
            self._awake.remove(generation.id)
            logger.info("%s goes to sleep, to make room.", generation.name)
        return True

    def _idlest_first(self, generations: Sequence[Generation]) -> list[Generation]:
        """Of those that are awake."""
        awake = (each for each in generations if each.id in self._awake)
        return sorted(awake, key=lambda each: -self._reports.load(each.id).idle_s)
