"""Runs a layout for real: a process for each replica, pinned as in a service, and all at work at once."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier, BrokenBarrierError
from typing import NamedTuple

from deployments.layouts import Layout, lay_out
from deployments.replica.core_claims import pin_thread
from gemma_engine import Engine
from gemma_engine.diagnosis.speed import STREAMS, Speeds, measure_speeds, predict_speeds
from gemma_engine.system.topology import Topology, read_topology
from gemma_engine.types import EngineOptions

NEARLY_AS_GOOD = 0.9  # of the best throughput: within it, more threads win, since each client is then faster
PROMPT_TOKENS_PER_THREAD = 64
CONTEXT = 128

_barrier: Barrier  # in a replica's process


class Trial(NamedTuple):
    layout: Layout
    nodes: int  # the most NUMA nodes that a replica spans
    measured: Speeds  # of the slowest replica
    predicted: Speeds

    @property
    def requests_per_second(self) -> float:
        return self.layout.replicas * self.measured.requests_per_second


def layouts_to_try(topology: Topology, useful_threads: int, most_replicas: int) -> list[Layout]:
    """The usual one; those with half and twice its threads; a replica to each node; and one over them all."""
    usual = lay_out(topology, useful_threads, most_replicas)
    sizes = max(1, usual.threads // 2), 2 * usual.threads, topology.usable_cores
    others = {lay_out(topology, threads, most_replicas) for threads in sizes}
    return sorted({usual, *others, lay_out(topology, useful_threads, most_replicas=1)})


def best_trial(trials: Sequence[Trial]) -> Trial:
    enough = NEARLY_AS_GOOD * max(each.requests_per_second for each in trials)
    return max(
        (each for each in trials if each.requests_per_second >= enough), key=lambda each: each.layout.threads
    )


def run_trial(model: str, options: EngineOptions, layout: Layout) -> Trial:
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(layout.replicas)
    with ProcessPoolExecutor(layout.replicas, context, _keep_barrier, (barrier,)) as processes:
        futures = [processes.submit(_run_replica, model, options, layout) for _ in range(layout.replicas)]
        trials = [trial for future in futures if (trial := future.result())]
    slowest = min(trials, key=lambda trial: trial.requests_per_second)
    return slowest._replace(nodes=max(trial.nodes for trial in trials))


def _keep_barrier(barrier: Barrier) -> None:
    global _barrier
    _barrier = barrier


def _run_replica(model: str, options: EngineOptions, layout: Layout) -> Trial | None:
    """None if another replica failed, whose error says why."""
    try:
        topology = read_topology()
        threads, _claims = pin_thread(layout.threads, topology, pins=topology.quota is None)
        own = {"threads": threads, "max_context": CONTEXT, "max_batch": STREAMS}
        engine = Engine.load(model, **dict(options) | own | {"prefix_cache": False, "speculation": False})
        measure_speeds(engine, STREAMS, _barrier.wait)  # which brings the weights into memory
        prompt_tokens = min(PROMPT_TOKENS_PER_THREAD * threads, engine.step_tokens)
        measured = measure_speeds(engine, prompt_tokens, _barrier.wait)
        _barrier.wait()
        nodes = {seat.node for seat in read_topology().seats(threads)}
        return Trial(layout, len(nodes), measured, predict_speeds(engine, threads))
    except BrokenBarrierError:
        return None
    except BaseException:
        _barrier.abort()
        raise
