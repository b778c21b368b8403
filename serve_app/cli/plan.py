"""`gemma-serve plan`: what fits on these nodes, and the config that runs it."""

import argparse
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from deployments.division import Planned, Shape, divide_memory, fill_cores
from deployments.settings import ModelSettings, Settings
from deployments.sizing import known_shape, pinned, router_bytes
from gemma_engine.cache.layout import TYPICAL_TOKENS
from gemma_engine.errors import ModelError
from gemma_engine.loading import fetch_for, open_checkpoint
from gemma_engine.loading.choices import describe_choices, describe_prefixes
from gemma_engine.models import PRESETS
from gemma_engine.system.memory import GIB
from gemma_engine.system.topology import Topology
from serve_app.cli.console import UsageError, say
from serve_app.cli.flags import add_engine_options, count, explain, flag_of, size
from serve_app.cli.launch import BUILDER
from serve_app.cli.model_flags import add_models, add_on_demand, given_models

# Those that decide how much memory it takes.
_OPTIONS = (
    "precision",
    "max_context",
    "max_batch",
    "lens",
    "draft_model",
    "drafter",
    "mmproj",
    "images",
    "audio",
    "adapters",
)
_OPTIONAL = ("images", "audio", "drafter")  # parts that are served unless a setting of that name is false


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "plan", help="size models for a cluster, and write their config", argument_default=argparse.SUPPRESS
    )
    parser.set_defaults(run=run)
    add_models(parser, "as for `serve`")
    parser.add_argument("--name", metavar="ALIAS", help="what requests call the model")
    parser.add_argument(
        "--ram", required=True, type=size, metavar="SIZE", help="of each node, such as 256GiB"
    )
    parser.add_argument("--cores", required=True, type=count, metavar="N", help="physical, on each node")
    parser.add_argument(
        "--numa-nodes", type=count, default=1, metavar="N", help="in each node, as `lscpu` counts them"
    )
    parser.add_argument("--nodes", type=count, default=1, metavar="N")
    add_on_demand(parser)
    add_engine_options(parser, *_OPTIONS)
    parser.add_argument(
        "-o", "--output", type=Path, default=None, metavar="FILE", help="write the YAML for `serve deploy`"
    )


def run(args: argparse.Namespace) -> None:
    given = given_models(args)
    if "model" not in given[0]:
        raise UsageError("name a model, as in --model 4b")
    try:
        models = Settings.model_validate({"models": given}).models
    except ValidationError as error:
        raise explain(error) from None
    if args.numa_nodes > args.cores:
        raise UsageError(f"{args.cores} cores cannot make {args.numa_nodes} NUMA nodes")
    plans = _plan(models, args)
    if isinstance(plans, ModelError):
        nearest = () if models[1:] else _nearest_choices(models[0], args)
        choices = "".join(f"\n  {choice}" for choice in nearest)
        raise ModelError(f"{plans}\nThe nearest that fit:{choices}" if choices else str(plans))
    entries = [_model_entry(model, plan, args.nodes) for model, plan in zip(models, plans, strict=True)]
    if args.output:  # first, since `| head` may end the command at any line that it prints
        _write_config(entries, args.output)
    print("\n\n".join(_describe(model, plan, args) for model, plan in zip(models, plans, strict=True)))
    if not args.output and (args.nodes > 1 or entries[1:]):
        print("\nAdd -o FILE for its config, and the steps that start it.")
    elif args.nodes > 1:
        print(_cluster_steps(args))
    else:
        flags = ["--config", str(args.output)] if args.output else _as_flags(entries[0])
        print(
            f"\nStart it on that machine, and stop it with Ctrl-C:\n  gemma-serve serve {shlex.join(flags)}"
        )


def _as_flags(entry: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in entry.items():
        if name == "adapters":
            for adapter, place in value.items():
                flags += [flag_of(name), f"{adapter}={place}"]
        elif isinstance(value, bool):
            flags.append(flag_of(name))
        else:
            flags += [flag_of(name), str(value)]
    return flags


def _cluster_steps(args: argparse.Namespace) -> str:
    run = "gemma-serve exec --multi-node"
    token = ".cache/gemma-serve/ray-home/.ray"
    node = f"--num-cpus={args.cores} --object-store-memory={1 << 28}"
    return f"""
Install gemma-serve at the same path on every node. In each one's shell, set HEAD to the first node's
address and NODE to its own.
1. On the first node:
  {run} ray start --head --node-ip-address=$HEAD {node}
2. On each of the others:
  mkdir -p ~/{token} && scp $HEAD:{token}/auth_token ~/{token}/
  {run} ray start --address=$HEAD:6379 --node-ip-address=$NODE {node}
3. On the first node. For clients on other machines, first set http_options.host in the file,
   and give it keys with args.api_key_file.
  {run} serve deploy {shlex.quote(str(args.output))}
  {run} serve status
To stop it, run the first of these on the first node, and then the second on every node:
  {run} serve shutdown --yes
  {run} ray stop"""


def _plan(models: list[ModelSettings], args: argparse.Namespace) -> list[Planned] | ModelError:
    """A model that cannot be read raises; if they do not fit, the reason is returned."""
    shapes = [
        Shape(*known_shape(each) or (each, open_checkpoint(fetch_for(each.model, each.engine_options))))
        for each in models
    ]
    try:
        shapes = fill_cores(shapes, args.ram, Topology.even(args.cores, args.numa_nodes))
        return divide_memory(shapes, args.ram, args.cores)
    except ModelError as error:
        return error


def _nearest_choices(model: ModelSettings, args: argparse.Namespace) -> Iterator[str]:
    """The first that fits of each kind of change: a shorter context, a lower precision, a smaller size."""
    preset = PRESETS.get(model.model.lower())
    sizes = [name for name, each in PRESETS.items() if preset and each.config.family == preset.config.family]
    smaller = sizes[: sizes.index(model.model.lower())] if preset else []
    lower = {"auto": ("q8", "q4"), "bf16": ("q8", "q4"), "q4": ()}.get(model.precision, ("q4",))
    kinds: list[list[dict[str, Any]]] = [
        [{}] if model.max_context else [],
        [{"precision": precision} for precision in lower],
        [{"model": name} for name in reversed(smaller)],
    ]
    for changes in kinds:
        with_any_context = [change | {"max_context": None} for change in changes]
        for other in (model.model_copy(update=change) for change in changes + with_any_context):
            if isinstance(plans := _plan([other], args), list):
                context = plans[0].memory.context
                yield f"--model {other.model} --precision {other.precision} --max-context {context}"
                break


def _describe(model: ModelSettings, plan: Planned, args: argparse.Namespace) -> str:
    memory = plan.memory
    per_node, threads = plan.model.replicas, plan.model.threads
    replicas = _all_replicas(plan, args.nodes)
    typical = min(TYPICAL_TOKENS, memory.context)
    short, full = (min(model.max_batch, memory.layout.sequences_of(n)) for n in (typical, memory.context))
    is_as_stored = model.precision == "auto" and not memory.widened
    rows = {} if memory.source in (model.model, model.model.lower()) else {"file": memory.source}
    rows |= {
        "precision": f"{memory.precision}, as the model is stored" if is_as_stored else memory.precision,
        "replicas per node": f"{per_node}, with {threads} threads each ({replicas} in all)",
        "step": f"up to {memory.step_tokens:,} tokens",
        "weights": f"{memory.weight_bytes / GIB:.2f} GiB",
        **describe_choices(memory),
        "cache": f"{memory.cache_bytes / GIB:.2f} GiB",
        "memory per replica": f"{memory.total_bytes / GIB:.2f} GiB",
        "memory per router": f"{router_bytes(args.ram) / GIB:.2f} GiB, for the requests that it holds",
        "context": f"{memory.context:,} tokens",
        "sequences per replica": f"{short} of {typical:,} tokens, or {full} of the full context",
        "earlier prompts": describe_prefixes(memory),
    }
    if model.on_demand:
        rows["on demand"] = f"yes, until it has been idle for {model.idle_s:g} s, or its room is needed"
    name = model.served_name if model.name or model.model.lower() in PRESETS else model.model
    title = f"{name} on {args.nodes} x ({args.ram / GIB:.0f} GiB, {args.cores} cores)"
    return "\n".join([title, *(f"  {name:<24}{value}" for name, value in rows.items())])


def _model_entry(model: ModelSettings, plan: Planned, nodes: int) -> dict[str, Any]:
    entry = {
        "model": _portable(model.model),
        "precision": model.precision,
        "replicas": _all_replicas(plan, nodes),
        "threads": plan.model.threads,
        "max_batch": model.max_batch,
        "max_context": plan.memory.context,
        "cache_bytes": plan.memory.cache_bytes,
    }
    entry |= model.model_dump(include={"name", "on_demand", "idle_s"}, exclude_defaults=True)
    entry |= {"memory_share": int(share)} if (share := plan.model.memory_share) else {}
    entry |= {"lens": model.lens} if model.lens else {}
    entry |= {"draft_model": _portable(model.draft_model)} if model.draft_model else {}
    entry |= {"mmproj": _portable(model.mmproj)} if model.mmproj else {}
    entry |= {part: False for part in _OPTIONAL if not getattr(pinned(model, plan.memory), part)}
    if model.adapters:
        entry["adapters"] = {name: _portable(place) for name, place in model.adapters.items()}
    return entry


def _all_replicas(plan: Planned, nodes: int) -> int:
    return plan.model.replicas * (1 if plan.model.on_demand else nodes)


def _write_config(entries: list[dict[str, Any]], path: Path) -> None:
    config = {
        "proxy_location": "HeadOnly",
        "http_options": {"host": "127.0.0.1", "port": 8000},
        "logging_config": {"enable_access_log": False},
        "applications": [{"name": "gemma", "import_path": BUILDER, "args": {"models": entries}}],
    }
    try:
        with path.open("x") as file:
            yaml.safe_dump(config, file, sort_keys=False)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    say(f"Wrote {path}.")


def _portable(name: str) -> str:
    """A name that means the same model from any folder."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name
