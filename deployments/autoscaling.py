"""Scaling by sequences. Serve's own policy counts calls, and to it a full replica is one open stream."""

import time

LOAD = "sequences"
REPORT_LIFE_S = 3.0  # routers repeat theirs for as long as anything waits


class Backlog:
    """One replica's share of the sequences that wait in the routers."""

    def __init__(self) -> None:
        self._reports: dict[str, tuple[float, float]] = {}

    def report(self, router_id: str, sequences: float) -> None:
        self._reports[router_id] = time.monotonic() + REPORT_LIFE_S, sequences

    def total(self) -> float:
        now = time.monotonic()
        self._reports = {router: report for router, report in self._reports.items() if report[0] > now}
        return sum(sequences for _, sequences in self._reports.values())
