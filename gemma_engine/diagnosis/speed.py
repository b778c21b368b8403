"""How fast a model runs here with each number of threads, and how the cores are best shared out."""

import time
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from gemma_engine.core.engine import Engine
from gemma_engine.kernels.limits import measure_limits
from gemma_engine.types import Request, Sampling, Seat

# Small, so that one thread gets through 27B in a minute or two.
BATCH = 16
PROMPT_TOKENS = 8
STEPS = 5
TYPICAL_PROMPT = 512
TYPICAL_REPLY = 128
NEARLY_AS_GOOD = 0.9  # of the best throughput: within it, more threads win, since each client is then faster


class Speed(NamedTuple):
    threads: int
    bandwidth: float  # the machine's, in bytes a second
    arithmetic: float  # the machine's, in float32 multiply-adds a second
    prefill: float  # this and the rest are tokens a second
    decode: float
    batch_decode: float


class Sharing(NamedTuple):
    replicas: int
    threads: int
    requests_per_second: float  # an estimate, for typical requests in full batches


def measure_speeds(engine: Engine, cores: int) -> Iterator[Speed]:
    """The engine must be idle, and have neither a prefix cache nor speculation."""
    _time_steps(engine)  # brings the weights into memory
    for threads in sorted({cores, *(cores >> halvings for halvings in range(cores.bit_length())), 1}):
        limits = measure_limits([Seat()] * threads)  # which the engine shares its pool of threads with
        prefill, batch_step, step = _time_steps(engine)
        yield Speed(threads, *limits, BATCH * PROMPT_TOKENS / prefill, 1 / step, BATCH / batch_step)


def sharings(speeds: Sequence[Speed], step_bytes: int, most_replicas: int) -> list[Sharing]:
    """Replicas are taken to slow each other only through the limits that all the cores showed together."""
    whole = speeds[-1]
    found = []
    for speed in speeds:
        replicas = min(most_replicas, whole.threads // speed.threads)
        crowding = max(1, replicas * speed.arithmetic / whole.arithmetic)
        step = max(crowding * BATCH / speed.batch_decode, replicas * step_bytes / whole.bandwidth)
        seconds = crowding * TYPICAL_PROMPT / speed.prefill + TYPICAL_REPLY * step / BATCH
        found.append(Sharing(replicas, speed.threads, replicas / seconds))
    return found


def best_sharing(choices: Sequence[Sharing]) -> Sharing:
    enough = NEARLY_AS_GOOD * max(each.requests_per_second for each in choices)
    return max(
        (each for each in choices if each.requests_per_second >= enough), key=lambda each: each.threads
    )


def _time_steps(engine: Engine) -> tuple[float, float, float]:
    """Of a batch's prompts, of one step of that batch, and of one step of a single sequence."""

    def timed_step() -> float:
        start = time.perf_counter()
        engine.step()
        return time.perf_counter() - start

    for row in range(BATCH):
        prompt = tuple(range(row, row + PROMPT_TOKENS))
        engine.add(Request(str(row), prompt, 3 * STEPS, Sampling(top_k=40), ignore_eos=True))
    prefill = timed_step()
    batch_step = median(timed_step() for _ in range(STEPS))
    for row in range(1, BATCH):
        engine.abort(str(row))
    step = median(timed_step() for _ in range(STEPS))
    engine.abort("0")
    return prefill, batch_step, step
