"""What the supervisor and the routers tell each other."""

from typing import NamedTuple

from deployments.lineup import Generation
from deployments.settings import Settings


class Entry(NamedTuple):
    generation: Generation
    adapters: dict[str, str]  # that its replicas hold, by key: its own, and any that are coming or going
    memory_cap: int | None = None  # of each replica. A change lowers it before it starts anything
    is_routed: bool = True  # new requests go to it. Else it is starting, or finishing what it has
    is_new: bool = False  # the change that is under way brings it
    is_asleep: bool = False
    waits_for_room: bool = False  # it is asked for, but cannot wake while other models are busy
    fault: str | None = None  # why its replicas do not start


class Table(NamedTuple):
    number: int  # rises with every change
    settings: Settings
    entries: dict[str, Entry]  # by the generation's id
    is_changing: bool = False
    refusal: str | None = None  # of the latest settings


class Load(NamedTuple):
    """One generation, as one router finds it."""

    replicas: int = 0  # that are ready
    requests: int = 0  # that have chosen it, and have not ended
    idle_s: float = 0.0
    adapters_in_use: frozenset[str] = frozenset()  # by key
    has_adapters: bool = True  # every ready replica holds those of its entry
    adapter_fault: str | None = None


class RouterReport(NamedTuple):
    router_id: str
    table_number: int
    loads: dict[str, Load]  # by the generation's id
