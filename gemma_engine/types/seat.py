"""Where one of the kernels' threads runs."""

from typing import NamedTuple


class Seat(NamedTuple):
    node: int = 0  # NUMA
    cpus: tuple[int, ...] = ()  # the hardware threads of its core, or none to leave it unpinned
