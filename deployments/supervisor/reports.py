"""What all the routers have said, as one view of each generation."""

from deployments.lineup import Generation
from deployments.table import Load, RouterReport

SILENCE_S = 10.0  # routers report every second, so one that has said nothing for longer is gone


class Reports:
    def __init__(self, now: float) -> None:
        self._started_at = now
        self._latest: dict[str, tuple[RouterReport, float]] = {}

    def hear(self, report: RouterReport, now: float) -> None:
        self._latest[report.router_id] = report, now

    def forget_silent(self, now: float) -> None:
        self._latest = {id: heard for id, heard in self._latest.items() if heard[1] > now - SILENCE_S}

    def are_whole(self, routers: int, now: float) -> bool:
        """A supervisor that has just started may not have heard of every request yet."""
        has_waited = now > self._started_at + SILENCE_S
        return len(self._latest) >= (1 if has_waited else routers)

    def are_of_table(self, number: int) -> bool:
        return all(report.table_number == number for report, _ in self._latest.values())

    def num_replicas(self, generation: Generation) -> int:
        """That it should have, or has if it has scaled up."""
        return max(generation.model.replicas, self.load(generation.id).replicas)

    def load(self, generation_id: str) -> Load:
        loads = [report.loads.get(generation_id, Load()) for report, _ in self._latest.values()] or [Load()]
        return Load(
            replicas=min(load.replicas for load in loads),
            requests=sum(load.requests for load in loads),
            idle_s=min(load.idle_s for load in loads),
            adapters_in_use=frozenset().union(*(load.adapters_in_use for load in loads)),
            has_adapters=all(load.has_adapters for load in loads),
            adapter_fault=next(filter(None, (load.adapter_fault for load in loads)), None),
        )
