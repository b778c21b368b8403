"""Takes the service from one lineup to the next with no request lost.

A generation that comes is started first. The routers then switch to the whole new lineup at once. What has
gone from it, a generation or an adapter, is kept until no router has a request for it. If anything fails to
start, the old lineup stays.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from deployments.lineup import Generation, Lineup
from deployments.supervisor.change import Change, Overlap
from deployments.supervisor.on_demand import OnDemand
from deployments.supervisor.reports import Reports
from deployments.supervisor.room import Node, fits, shortfall
from deployments.table import Entry, RouterReport, Table

logger = logging.getLogger(__name__)

REFUSED = "The new settings are refused, and the old ones stay:"
STRAGGLERS_S = 60.0  # that a change waits for a model's other replicas, once it has one


class Cluster(NamedTuple):
    """What Ray says at one moment."""

    nodes: Sequence[Node]
    nodes_now: Sequence[Node]  # less any memory that has been taken without Ray's knowing
    can_grow: bool = False  # it adds nodes for replicas that wait
    failures: Mapping[str, str] = {}  # why Serve cannot start a generation, by its id


class Order(NamedTuple):
    generation: Generation
    replicas: int | None  # None leaves that to its settings


@dataclass
class State:
    """All that a supervisor needs in order to take over from one that died."""

    lineup: Lineup
    latest_id: str  # of the last lineup that was asked for
    table: Table
    change: Change | None = None
    refusal: str | None = None
    orders: dict[str, Order] = field(default_factory=dict)  # by the generation's id
    awake: set[str] = field(default_factory=set)

    @classmethod
    def first(cls, lineup: Lineup) -> Self:
        return cls(lineup, lineup.id, Table(0, lineup.settings, {}))


class Supervisor:
    """Call `decide` again and again. Then carry out `state.orders`, and give the routers `state.table`."""

    def __init__(self, state: State, now: float) -> None:
        self.state = state
        self._reports = Reports(now)
        self._on_demand = OnDemand(state.awake, self._reports)

    @property
    def is_starting_replicas(self) -> bool:
        running = (id for id, order in self.state.orders.items() if order.replicas != 0)
        return bool(self.state.change) or any(not self._reports.load(id).replicas for id in running)

    @property
    def has_models_on_demand(self) -> bool:
        return any(order.generation.model.on_demand for order in self.state.orders.values())

    @property
    def has_settled(self) -> bool:
        """No change is under way, and every router knows the outcome of the last."""
        return not self.state.change and self._reports.are_of_table(self.state.table.number)

    def has_nothing_to_do(self, wanted: Lineup) -> bool:
        """The usual state, in which Ray need not be asked about anything."""
        entries = self.state.table.entries.values()
        is_plain = all(
            entry.is_routed
            and entry.adapters == entry.generation.adapters
            and not (entry.fault or entry.generation.model.on_demand)
            for entry in entries
        )
        return is_plain and wanted.id == self.state.latest_id and not self.is_starting_replicas

    def hear(self, report: RouterReport, now: float) -> None:
        self._reports.hear(report, now)
        self._reports.forget_silent(now)

    def decide(self, wanted: Lineup, cluster: Cluster, now: float) -> None:
        state = self.state
        self._reports.forget_silent(now)
        knows_all = self._reports.are_whole(state.lineup.settings.routers, now)
        # A router with an older table may yet send a request to what is no longer in this one.
        is_settled = knows_all and self._reports.are_of_table(state.table.number)

        leftovers = self._leftovers(is_settled)
        if wanted.id != state.latest_id:
            self._begin(wanted, cluster)
        elif state.change and is_settled:
            self._advance(state.change, cluster, now)
        entries = self._entries(leftovers)
        generations = [entry.generation for entry in entries.values()]
        state.awake.intersection_update(entries)
        if knows_all:
            self._wake_and_rest(generations, cluster, now)

        state.orders = {each.id: Order(each, self._ordered_replicas(each)) for each in generations}
        # A model that a change puts on demand is then awake, and keeps its replicas.
        state.awake.update(each.id for each in generations if not each.model.on_demand)
        self._publish(entries, cluster)

    @property
    def _routed(self) -> Lineup:
        change = self.state.change
        return change.new if change and change.overlap == Overlap.NONE else self.state.lineup

    def _leftovers(self, is_settled: bool) -> dict[str, Entry]:
        """What of the present table may still be in use."""
        kept = {}
        for id, entry in self.state.table.entries.items():
            load = self._reports.load(id)
            if not is_settled:
                kept[id] = entry
            elif entry.is_routed or load.requests:
                in_use = load.adapters_in_use.union(entry.generation.adapters)
                kept[id] = entry._replace(
                    adapters={key: place for key, place in entry.adapters.items() if key in in_use}
                )
        return kept

    def _entries(self, leftovers: dict[str, Entry]) -> dict[str, Entry]:
        change = self.state.change
        coming = change.new.generations if change else {}
        routed = self._routed.generations
        new = coming.keys() - self.state.lineup.generations.keys()
        entries = {}
        for id in routed | coming | leftovers:  # in the order in which clients see them
            generation = routed.get(id) or coming.get(id) or leftovers[id].generation
            held = (each[id].adapters for each in (leftovers, coming, routed) if id in each)
            adapters = {key: place for places in held for key, place in places.items()}
            caps = (each.model.memory_cap for each in (generation, coming.get(id, generation)))
            entries[id] = Entry(
                generation, adapters, min(filter(None, caps), default=None), id in routed, id in new
            )
        return entries

    def _publish(self, entries: dict[str, Entry], cluster: Cluster) -> None:
        state = self.state
        faults = dict(cluster.failures) | self._on_demand.faults
        entries = {
            id: entry._replace(
                is_asleep=state.orders[id].replicas == 0,
                waits_for_room=self._on_demand.waits_for_room(id),
                fault=faults.get(id),
            )
            for id, entry in entries.items()
        }
        table = Table(state.table.number, self._routed.settings, entries, bool(state.change), state.refusal)
        if table != state.table or list(table.entries) != list(state.table.entries):
            state.table = table._replace(number=table.number + 1)

    def _begin(self, wanted: Lineup, cluster: Cluster) -> None:
        state = self.state
        state.latest_id = wanted.id
        state.refusal = None
        generations = {
            id: state.orders[id].generation.continued_as(each) if id in state.orders else each
            for id, each in wanted.generations.items()
        }
        change = state.change = Change(state.lineup, wanted.model_copy(update={"generations": generations}))
        if reason := shortfall(cluster.nodes, change.new):
            # If the old lineup does not fit either, nodes are missing, and they may come back.
            if not (cluster.can_grow or shortfall(cluster.nodes, change.old)):
                self._refuse(reason)
        elif change.coming:
            overlaps = (replace(change, overlap=each) for each in (Overlap.WHOLE, Overlap.HALF))
            fitting = (each for each in overlaps if cluster.can_grow or self._has_room_for(each, cluster))
            change.overlap = next((each.overlap for each in fitting), Overlap.NONE)
            logger.info("Starting %s: %s.", _names(change.coming), change.overlap.value)

    def _has_room_for(self, change: Change, cluster: Cluster) -> bool:
        counts = [
            (each, change.reduced_replicas(each) or self._reports.num_replicas(each))
            for each in change.side_by_side()
            if not each.model.on_demand or self._on_demand.is_busy(each)
        ]
        return fits(cluster.nodes_now, counts)

    def _advance(self, change: Change, cluster: Cluster, now: float) -> None:
        loads = {id: self._reports.load(id) for id in change.new.generations}
        faults = [(each, cluster.failures.get(each.id)) for each in change.coming]
        faults += [(each, loads[id].adapter_fault) for id, each in change.new.generations.items()]
        for generation, fault in faults:
            if fault:
                return self._refuse(f"{generation.name}: {fault}")
        has_adapters = all(load.has_adapters for load in loads.values())
        if not (has_adapters and all(loads[each.id].replicas for each in change.coming)):
            return
        change.usable_at = change.usable_at or now
        has_all = all(
            loads[each.id].replicas >= (change.reduced_replicas(each) or each.model.replicas)
            for each in change.coming
        )
        if has_all or change.overlap == Overlap.NONE or now > change.usable_at + STRAGGLERS_S:
            self.state.lineup = change.new
            self.state.change = None
            logger.info("Serving %s, with the new settings.", _names(list(change.new.generations.values())))

    def _refuse(self, reason: str) -> None:
        self.state.change = None
        self.state.refusal = reason
        logger.error("%s %s", REFUSED, reason)

    def _ordered_replicas(self, generation: Generation) -> int | None:
        state = self.state
        if generation.model.on_demand:
            return None if generation.id in state.awake else 0
        lineups = (state.change.new, self._routed) if state.change else (state.lineup,)
        if not any(generation.id in lineup.generations for lineup in lineups):
            return state.orders[generation.id].replicas  # it is leaving, and must not grow back
        return state.change.reduced_replicas(generation) if state.change else None

    def _wake_and_rest(self, generations: list[Generation], cluster: Cluster, now: float) -> None:
        on_demand = [each for each in generations if each.model.on_demand]
        others = [
            (each, self._ordered_replicas(each) or self._reports.num_replicas(each))
            for each in generations
            if not each.model.on_demand
        ]
        self._on_demand.rest(on_demand, cluster.failures, now)
        self._on_demand.wake(on_demand, others, cluster.nodes_now, now)


def _names(generations: list[Generation]) -> str:
    return ", ".join(each.name for each in generations)
