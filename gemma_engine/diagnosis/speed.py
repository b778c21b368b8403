"""How fast one engine runs, and how fast its profile says that it should."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from gemma_engine.core.engine import Engine
from gemma_engine.diagnosis.scaling import predict_seconds, typical
from gemma_engine.kernels.pool import take_profile
from gemma_engine.types import Request, Sampling

STREAMS = 16
STEPS = 7
PROFILED_STEPS = 3  # few, since one thread runs them
TYPICAL_PROMPT = 512
TYPICAL_REPLY = 128


class Speeds(NamedTuple):
    """In tokens a second."""

    prompts: float
    streams: float  # of all `STREAMS` together
    one_stream: float

    @property
    def requests_per_second(self) -> float:
        """An estimate, for typical requests in full batches."""
        return 1 / (TYPICAL_PROMPT / self.prompts + TYPICAL_REPLY / self.streams)


def measure_speeds(engine: Engine, prompt_tokens: int, together: Callable[[], object]) -> Speeds:
    """`together` is called before each part, so that replicas can wait for each other."""

    def seconds(steps: int) -> float:
        together()
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - start)
        return median(times)

    return _speeds(engine, prompt_tokens, seconds, STEPS)


def predict_speeds(engine: Engine, threads: int) -> Speeds:
    """As if memory were no limit. Only the streams' are telling: the prompts are cut short for one thread."""

    def seconds(steps: int) -> float:
        profiles = [take_profile(engine.card.kernels, threads, engine.step) for _ in range(steps)]
        return predict_seconds(typical(profiles))

    return _speeds(engine, STREAMS, seconds, PROFILED_STEPS)


def _speeds(engine: Engine, prompt_tokens: int, seconds: Callable[[int], float], steps: int) -> Speeds:
    """The engine must be idle, and have neither a prefix cache nor speculation."""
    each = prompt_tokens // STREAMS
    for row in range(STREAMS):
        prompt = tuple(range(row, row + each))
        engine.add(Request(str(row), prompt, 3 * steps, Sampling(top_k=40), ignore_eos=True))
    prompts = STREAMS * each / seconds(1)
    streams = STREAMS / seconds(steps)
    for row in range(1, STREAMS):
        engine.abort(str(row))
    one_stream = 1 / seconds(steps)
    engine.abort("0")
    return Speeds(prompts, streams, one_stream)
