"""`gemma-serve bench`: how fast a model is on this machine, and the replicas and threads to serve it with."""

import argparse

from deployments.settings import ModelSettings
from deployments.sizing import most_replicas
from gemma_engine.loading import fetch, open_checkpoint
from gemma_engine.loading.packing.layout import plan_layout
from gemma_engine.system.memory import available_memory
from gemma_engine.system.topology import usable_cores
from serve_app.cli.console import UsageError
from serve_app.cli.flags import add_engine_options, add_model

HEADING = """\
         This machine's limits | Tokens a second, and the share of the limit that binds
threads   GB/s  G mult-adds/s  |        prompts       1 stream     16 streams"""


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("bench", help="time a model here, and choose its replicas and threads")
    parser.set_defaults(run=run)
    add_model(parser)
    add_engine_options(parser, "precision")


def run(args: argparse.Namespace) -> None:
    from gemma_engine import Engine  # imports JAX, which the other commands do without
    from gemma_engine.diagnosis import speed

    source = fetch(args.model)
    cores = usable_cores()
    checkpoint = open_checkpoint(source)
    if checkpoint.embedder:
        raise UsageError(f"{args.model} is an embedding model, and only those that write text can be timed")
    fitting = most_replicas(
        ModelSettings(model=source, precision=args.precision), checkpoint, available_memory()
    )
    layout = plan_layout(checkpoint, args.precision)
    step_bytes = layout.step_bytes(checkpoint.architecture.head)
    weights = layout.layer_weights.total()
    head_weights = checkpoint.config.vocab_size * checkpoint.config.width
    engine = Engine.load(
        source,
        precision=args.precision,
        max_context=32,
        max_batch=speed.BATCH,
        prefix_cache=False,
        speculation=False,
    )
    print(f"{args.model} at {engine.card.precision}, on the {engine.card.kernels} kernels\n\n{HEADING}")
    speeds = []
    for each in speed.measure_speeds(engine, cores):
        speeds.append(each)
        print(
            f"{each.threads:7}{each.bandwidth / 1e9:7.1f}{each.arithmetic / 1e9:15.0f}  |"
            f"{each.prefill:9.1f}{each.prefill * weights / each.arithmetic:6.0%}"
            f"{each.decode:9.1f}{each.decode * step_bytes / each.bandwidth:6.0%}"
            f"{each.batch_decode:9.1f}{each.batch_decode * (weights + head_weights) / each.arithmetic:6.0%}",
            flush=True,
        )
    print(
        "\nMemory binds one stream, and arithmetic the rest. Integer products can pass its float32 limit.\n\n"
        f"Estimated requests a minute, each of {speed.TYPICAL_PROMPT} + {speed.TYPICAL_REPLY} tokens:"
    )
    choices = speed.sharings(speeds, step_bytes, fitting)
    for choice in choices:
        print(f"  {choice.replicas:3} x {choice.threads:<3} threads{60 * choice.requests_per_second:10.1f}")
    best = speed.best_sharing(choices)
    print(f"\nServe it with: --replicas {best.replicas} --threads {best.threads}")
