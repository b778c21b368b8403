"""`gemma-serve bench`: how fast a model is on this machine, and the replicas and threads to serve it with."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from pathlib import Path
from platform import release, system
from typing import TYPE_CHECKING

from deployments.layouts import lay_out, useful_threads
from deployments.settings import ModelSettings
from deployments.sizing import most_replicas
from gemma_engine import __version__
from gemma_engine.kernels import select_variant
from gemma_engine.kernels.limits import Limits, measure_limits
from gemma_engine.loading import Checkpoint, fetch, open_checkpoint
from gemma_engine.loading.packing.layout import plan_layout
from gemma_engine.system.memory import GIB, available_memory
from gemma_engine.system.topology import processor_name, read_topology
from serve_app.cli.console import UsageError, say
from serve_app.cli.flags import add_engine_options, add_model

if TYPE_CHECKING:
    from deployments.trials import Trial

HEADING = """\
Tokens a second of one replica, while all run. After each, the share of the limit that binds it.

                       |      prompts |            16 streams |              1 stream | requests
replicas threads nodes |     measured | predicted    measured | predicted    measured | a minute"""
FOOTNOTE = """
Memory binds one stream, and arithmetic the rest. Integer products can pass its float32 limit.
A prediction comes from one thread's profile of a step, and for one stream from the memory's limit too.
A request is 512 + 128 tokens."""


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("bench", help="time a model here, and choose its replicas and threads")
    parser.set_defaults(run=run)
    add_model(parser)
    add_engine_options(parser, "precision")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="also write the report there")


def run(args: argparse.Namespace) -> None:
    if args.output and (args.output.exists() or not args.output.absolute().parent.is_dir()):
        raise UsageError(f"cannot write {args.output}: it exists, or its folder does not")
    name = ModelSettings(model=args.model).served_name  # which shows no folder to whoever is sent the report
    model = ModelSettings(model=fetch(args.model), name=name, precision=args.precision)
    checkpoint = open_checkpoint(model.model)
    if checkpoint.embedder:
        raise UsageError(f"{args.model} is an embedding model, and only those that write text can be timed")
    lines = []
    for line in _report(model, checkpoint):
        print(line, flush=True)
        lines.append(line)
    if args.output:
        try:
            args.output.write_text("\n".join([*lines, ""]))
        except OSError as error:
            raise UsageError(f"cannot write {args.output}: {error.strerror}") from None
        say(f"Wrote {args.output}.")


def _report(model: ModelSettings, checkpoint: Checkpoint) -> Iterator[str]:
    from deployments.trials import best_trial, layouts_to_try, run_trial  # imports JAX, unlike most commands

    topology = read_topology()
    ram = available_memory()
    limits = measure_limits(topology.seats(topology.usable_cores))
    precision = plan_layout(checkpoint, model.precision).precision
    yield f"Model:    {model.served_name} at {precision}, on the {select_variant()} kernels"
    yield f"Software: gemma-serve {__version__} on {system()} {release()}"
    yield f"Machine:  {processor_name()}, {topology.describe()}, {ram / GIB:.0f} GiB available"
    yield f"Limits:   {limits.bandwidth / 1e9:.1f} GB/s, {limits.arithmetic / 1e9:.0f} G multiply-adds/s\n"
    yield HEADING

    sizing = topology, useful_threads(checkpoint.config), most_replicas(model, checkpoint, ram)
    trials = []
    for layout in layouts_to_try(*sizing):
        try:
            trials.append(run_trial(model.model, model.engine_options, layout))
        except BrokenExecutor:
            raise UsageError(
                f"one of {layout.replicas} replicas was killed, perhaps for lack of memory"
            ) from None
        yield _row(trials[-1], model, checkpoint, limits)
    yield FOOTNOTE

    best = best_trial(trials).layout
    default = ", which is the default here" if best == lay_out(*sizing) else ""
    yield f"\nServe it with --replicas {best.replicas} --threads {best.threads}{default}."


def _row(trial: Trial, model: ModelSettings, checkpoint: Checkpoint, limits: Limits) -> str:
    (replicas, threads), nodes, measured, predicted = trial
    packed = plan_layout(checkpoint, model.precision)
    weights = packed.layer_weights.total()
    head_weights = checkpoint.config.vocab_size * checkpoint.config.width
    most_prompts = limits.arithmetic / replicas / weights
    most_streams = limits.arithmetic / replicas / (weights + head_weights)
    most_one_stream = limits.bandwidth / replicas / packed.step_bytes(checkpoint.architecture.head)
    return (
        f"{replicas:8}{threads:8}{nodes:6} |{measured.prompts:8.1f}{measured.prompts / most_prompts:5.0%} |"
        f"{predicted.streams:9.1f}{measured.streams:8.1f}{measured.streams / most_streams:5.0%} |"
        f"{min(predicted.one_stream, most_one_stream):9.1f}"
        f"{measured.one_stream:8.1f}{measured.one_stream / most_one_stream:5.0%} |"
        f"{60 * trial.requests_per_second:9.1f}"
    )
