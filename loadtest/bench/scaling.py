"""What limits a step on many cores, counted on one: its serial time, its jobs and their longest tasks.

python -m loadtest.bench.scaling gemma-4-26b-a4b gemma-4-31b

It runs six layers with random weights, which is one repeat of their pattern, and scales those to all.
"""

import argparse
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from unittest.mock import patch

from gemma_engine import Engine
from gemma_engine.diagnosis.scaling import predict_seconds, typical
from gemma_engine.execution.runner import ModelRunner, StepOutput
from gemma_engine.kernels.pool import Profile, take_profile
from gemma_engine.models import PRESETS
from gemma_engine.types import ModelConfig, Request, Sampling, StepPlan

LAYERS = 6
STREAMS = 32
PROMPT_TOKENS = 256


def at_full_depth(engine: Engine, threads: int, config: ModelConfig) -> Profile:
    """Of the next step."""
    returned = []
    run = ModelRunner.run

    def noted_run(runner: ModelRunner, plan: StepPlan) -> StepOutput:
        output = run(runner, plan)
        returned.append(time.monotonic())
        return output

    with patch.object(ModelRunner, "run", noted_run):
        profile = take_profile(engine.card.kernels, threads, engine.step)
    decoder = [job for job in profile.jobs if job.start < returned[0]]
    # Before the layers come the embedding and each kind of layer's rotations, and after them the final norm.
    *in_layers, after = decoder[1 + len(config.distinct_specs) :]
    added = len(config.layers) // LAYERS - 1
    seconds = profile.seconds + added * (after.start - in_layers[0].start)
    return Profile(threads, seconds, profile.jobs + added * in_layers)


def add_requests(engine: Engine, count: int, prompt_tokens: int, reply_tokens: int) -> None:
    for index in range(count):
        prompt = tuple(random.choices(range(1000, 200_000), k=prompt_tokens))
        engine.add(Request(str(index), prompt, reply_tokens, Sampling(1.0, 64, 0.95), ignore_eos=True))


def workloads(engine: Engine) -> Iterator[tuple[str, int, Callable[[], None]]]:
    """Each with the steps to take the median of, and what must be done before each step."""
    add_requests(engine, STREAMS, 2, 500)
    engine.step()
    yield f"{STREAMS} streams", 3, lambda: None
    for index in range(1, STREAMS):
        engine.abort(str(index))
    yield "1 stream", 9, lambda: None
    engine.abort("0")
    yield "prompt", 3, lambda: add_requests(engine, 1, PROMPT_TOKENS, 1)


def report(size: str, precision: str, thread_counts: list[int]) -> None:
    preset = PRESETS[size]
    cut = replace(preset, config=replace(preset.config, layers=preset.config.layers[:LAYERS]))
    with patch.dict(PRESETS, {size: cut}):
        plain = dict.fromkeys(("speculation", "images", "prefix_cache"), False)
        engine = Engine.load(f"random:{size}", precision=precision, max_context=1024, **plain)
    for name, steps, prepare in workloads(engine):
        for threads in thread_counts:
            profiles = []
            for _ in range(steps):
                prepare()
                profiles.append(at_full_depth(engine, threads, preset.config))
            profile = typical(profiles)
            alone = profile.seconds
            serial = profile.serial_seconds
            predicted = predict_seconds(profile)
            print(
                f"{size:16}{name:11}{threads:8}{alone:10.2f}{len(profile.jobs):6}{1e3 * serial:11.2f}"
                f"{serial / alone:9.3%}{1e3 * predicted:14.1f}{alone / predicted / threads:12.0%}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="+", choices=PRESETS, metavar="SIZE")
    parser.add_argument("--precision", default="q8")
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64, 128])
    args = parser.parse_args()
    print(f"{'':27} threads  alone, s  jobs serial, ms    share predicted, ms  efficiency")
    for size in args.sizes:
        report(size, args.precision, args.threads)


if __name__ == "__main__":
    main()
