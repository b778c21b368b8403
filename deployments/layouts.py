"""How a machine's cores are divided among the replicas of one model."""

import math
from typing import NamedTuple

from gemma_engine.system.topology import Topology
from gemma_engine.types import ModelConfig

WIDTH_PER_THREAD = 160  # the narrowest product then has ten panels for each thread
FEWEST_THREADS = 4  # below this, a replica's own costs count for more than its threads' waits
MOST_THREADS = 32  # past this, a step's serial time begins to count
ENOUGH_USED = 0.75  # of the cores


class Layout(NamedTuple):
    replicas: int
    threads: int  # of each


def useful_threads(config: ModelConfig) -> int:
    return min(max(2 ** round(math.log2(config.width / WIDTH_PER_THREAD)), FEWEST_THREADS), MOST_THREADS)


def lay_out(topology: Topology, threads: int, most_replicas: int) -> Layout:
    """Replicas of about so many threads, each within a NUMA node. If too few fit, they span nodes."""
    cores = topology.usable_cores
    # Under a quota nothing is pinned, so the nodes are the scheduler's to choose.
    sizes = [len(node) for node in topology.nodes.values()] if topology.quota is None else [cores]
    usual_size = min(size for size in sizes if size >= ENOUGH_USED * max(sizes))

    for per_node in range(max(1, usual_size // threads), 0, -1):
        each = usual_size // per_node
        replicas = sum(min(per_node, size // each) for size in sizes)
        if replicas <= most_replicas and replicas * each >= ENOUGH_USED * cores:
            return Layout(replicas, each)

    fewer = range(1, min(most_replicas, len(sizes) - 1) + 1)
    replicas = max((count for count in fewer if len(sizes) % count == 0), default=1)
    return Layout(replicas, cores // replicas)
