"""Whether replicas fit on the nodes. Ray places them; this only foresees whether it can."""

from collections.abc import Sequence
from typing import NamedTuple

from deployments.lineup import Generation, Lineup
from gemma_engine.system.memory import GIB

Counts = Sequence[tuple[Generation, int]]  # of replicas


class Node(NamedTuple):
    cpus: float
    memory: float


def fits(nodes: Sequence[Node], counts: Counts) -> bool:
    """The largest first, each on the node with the most left, since Serve spreads replicas too."""
    left = list(nodes)
    for generation, count in sorted(counts, key=lambda each: (each[0].memory, each[0].cpus), reverse=True):
        places = [generation.model.max_replicas_per_node or count] * len(left)
        for _ in range(count):
            roomy = (
                number
                for number, node in enumerate(left)
                if places[number] and node.cpus >= generation.cpus and node.memory >= generation.memory
            )
            chosen = max(roomy, key=left.__getitem__, default=None)
            if chosen is None:
                return False
            left[chosen] = Node(left[chosen].cpus - generation.cpus, left[chosen].memory - generation.memory)
            places[chosen] -= 1
    return True


def shortfall(nodes: Sequence[Node], lineup: Lineup) -> str | None:
    """Why it does not fit. Models on demand take turns, so each must fit only beside those that are not."""
    counts = [(each, each.model.replicas) for each in lineup.generations.values()]
    always = [each for each in counts if not each[0].model.on_demand]
    for together in (always, *([*always, each] for each in counts if each[0].model.on_demand)):
        if not fits(nodes, together):
            needs = "; ".join(f"{each.name} needs {count} x {_size(each)}" for each, count in together)
            have = ", ".join(_size(node) for node in nodes if node.cpus)
            return f"The models do not fit: {needs}. The nodes have {have or 'no CPUs'}."
    return None


def _size(thing: Generation | Node) -> str:
    return f"({thing.memory / GIB:.1f} GiB, {thing.cpus:.0f} CPUs)"
