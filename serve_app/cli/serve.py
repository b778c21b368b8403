"""`gemma-serve serve`: models on a private Ray, until Ctrl-C."""

import argparse
import json
import os
import shlex
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from deployments.ray_adapter.local_cluster import ClusterError, LocalCluster
from deployments.settings import Address, ModelSettings, Settings
from deployments.supervisor.supervisor import REFUSED
from gemma_engine.errors import ModelError
from gemma_engine.types import EngineOptions
from serve_app.api.keyring import KEY_VARIABLE
from serve_app.cli.config_file import read_config
from serve_app.cli.console import UsageError, complain, say, speaking_through
from serve_app.cli.flags import add_engine_options, add_today, explain, given_fields
from serve_app.cli.launch import BUILDER, DEFAULT_MODEL, base_url, signals_interrupt, wait_until_healthy
from serve_app.cli.log_output import FORMATS, LogOutput
from serve_app.cli.model_flags import add_models, add_on_demand, given_models
from serve_app.cli.preflight import Route, check_keys, holding_address
from serve_app.cli.preparation import Memory, Prepared, prepare, prepare_again
from serve_app.cli.service_manager import Reloads, drain_on_sigterm, notify

_KEY_HEADER = f' -H "Authorization: Bearer ${KEY_VARIABLE}"'
_EXAMPLES: dict[Route, dict[str, Any]] = {
    "chat/completions": {"max_tokens": 32, "messages": [{"role": "user", "content": "Why is the sky blue?"}]},
    "completions": {"max_tokens": 32, "prompt": "The sky is blue because"},
    "embeddings": {"input": "The sky is blue."},
    "rerank": {"query": "Which planet is red?", "documents": ["Venus is hot.", "Mars is red."]},
    "decisions": {
        "input": "It is raining.",
        "questions": [{"type": "predicate", "instructions": "Is it wet?"}],
    },
}


def add_parser(commands: argparse._SubParsersAction) -> None:
    # A flag that is not given is left out, so that every default has one home: the settings.
    parser = commands.add_parser(
        "serve", help="serve one model or several", argument_default=argparse.SUPPRESS
    )
    parser.set_defaults(run=run)

    def flag(owner: type[BaseModel], name: str, text: str, **options: Any) -> None:
        default = owner.model_fields[name.replace("-", "_")].default
        suffix = f" (default: {default})" if isinstance(default, str | int | float) else ""
        options.setdefault("metavar", "N")
        parser.add_argument(f"--{name}", help=text + suffix, **options)

    add_models(
        parser,
        "a size (270m, 1b, 4b, 12b, 27b, gemma-4-e2b, ...), a Hugging Face id, a Kaggle handle, a folder, "
        "a GGUF file, ollama:NAME, or random:SIZE (default: 270m at q8)",
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="run that YAML, from `plan`; SIGHUP reads it again"
    )
    flag(ModelSettings, "name", "what requests call the model", metavar="ALIAS")
    parser.add_argument("--embedding-model", metavar="M", help="another model, for /v1/embeddings")
    parser.add_argument("--rerank-model", metavar="M", help="another, for /v1/rerank: a cross-encoder")
    flag(Address, "host", "the address to listen on", metavar="HOST")
    flag(Address, "port", "the port to listen on")
    parser.add_argument(
        "--api-key", metavar="K", help=f"require this key; {KEY_VARIABLE} keeps it from other users"
    )
    flag(
        Settings,
        "api-key-file",
        "require one of the keys in this file, each on a line with any name and limits of its own",
        metavar="FILE",
        type=os.path.abspath,
    )
    parser.add_argument(
        "--no-auth", action="store_true", help="with no key, answer other machines too, and any Host"
    )
    flag(
        Settings,
        "cors-origins",
        "web pages that may call the API from a browser",
        metavar="ORIGIN",
        nargs="+",
    )
    add_today(parser, "this machine's")
    flag(Settings, "thinking-budget", "tokens after which a thought is closed, unless a request sets its own")
    parser.add_argument("--end-loops", action="store_true", help="end a reply that keeps repeating itself")
    parser.add_argument(
        "--replicas",
        metavar="N",
        help="copies of the model (default: as `plan` would choose; with --threads, 1)",
    )
    add_on_demand(parser)
    add_engine_options(parser, *EngineOptions.model_fields)
    flag(Settings, "max-queue", "requests that may wait beyond those running")
    flag(
        Settings,
        "router-bytes",
        "memory for the requests in the router (default: an eighth of the machine's, from 512MiB to 2GiB)",
        metavar="SIZE",
    )
    flag(Settings, "request-timeout-s", "the longest that a request may take, waiting included")
    flag(Settings, "batch-size", "prompts that the router sends to a replica at once")
    flag(Settings, "batch-wait-ms", "how long a batch stays open while no replica is idle")
    parser.add_argument(
        "--log-format", choices=FORMATS, default="text", help="of the log on standard output (default: text)"
    )


def _retrieval_models(args: argparse.Namespace) -> dict[Route, str]:
    """By the route that each is for. They are listed after the other models."""
    flags: dict[Route, str] = {"embeddings": "embedding_model", "rerank": "rerank_model"}
    return {route: getattr(args, flag) for route, flag in flags.items() if flag in args}


def read_settings(args: argparse.Namespace) -> Settings:
    first, *others = given_models(args)
    if "config" in args:
        if first or _retrieval_models(args):
            raise UsageError(
                f"with --config, set {next(iter(first), 'each model')} in {args.config}, under `models`"
            )
        fields = read_config(args.config)
    else:
        fields = {"models": [first if "model" in first else DEFAULT_MODEL | first, *others], "listen": {}}
    for name in _retrieval_models(args).values():
        shared = {key: first[key] for key in ("ops", "threads", "on_demand", "idle_s") if key in first}
        fields["models"].append({"model": name} | shared)
    try:
        return Settings.model_validate(
            fields | given_fields(args, Settings) | {"listen": fields["listen"] | given_fields(args, Address)}
        )
    except ValidationError as error:
        is_in_flag = any(str(part) in args for part in error.errors()[0]["loc"][-1:])
        raise explain(error, None if is_in_flag else getattr(args, "config", None)) from None


def run(args: argparse.Namespace) -> None:
    log = LogOutput(args.log_format)
    with speaking_through(log) if log.is_json else nullcontext():
        with suppress(KeyboardInterrupt), signals_interrupt():
            _serve(args, log)
        say("Stopped.")


def _serve(args: argparse.Namespace, log: LogOutput) -> None:
    started = time.monotonic()
    reloads = Reloads()
    settings = read_settings(args)
    assert settings.listen
    with holding_address(settings.listen):
        if "api_key" in args:
            # Ray's processes inherit it. In the settings, it would be shown and logged.
            os.environ[settings.api_key_env or KEY_VARIABLE] = args.api_key
        has_keys = check_keys(settings)
        memory = Memory.now(settings)
        with LocalCluster(BUILDER, memory.for_replicas, log.write) as cluster:
            prepared = _prepare(args, settings, memory)  # while Ray starts
            say("Starting Ray ...")
            stages = cluster.stages(prepared.settings)
            next(stages)
            say(f"Loading and compiling ... (Ray's own logs: {cluster.folder})")
            next(stages)
            wait_until_healthy(settings.listen)
            drain_on_sigterm(cluster.drain)
            _greet(prepared, time.monotonic() - started, has_keys, say if log.is_json else _print)
            notify("READY=1")
            with speaking_through(cluster.log_handler()):
                reloads.start(_Reloader(args, prepared, cluster))
                next(stages)


def _prepare(args: argparse.Namespace, settings: Settings, memory: Memory) -> Prepared:
    fills_machine = not any(name in args for name in ("config", "replicas", "threads"))
    is_default = "config" not in args and "model" not in given_models(args)[0]
    prepared = prepare(settings, memory, fills_machine, may_fall_back=is_default)
    found = reversed(prepared.routes.values())
    for route, name in reversed(_retrieval_models(args).items()):
        if next(found) != route:
            raise UsageError(
                f"{name} is not {'a cross-encoder' if route == 'rerank' else 'an embedding model'}"
            )
    return prepared


@dataclass
class _Reloader:
    args: argparse.Namespace
    running: Prepared
    cluster: LocalCluster

    def __call__(self) -> None:
        """With no config, only files can have changed. The supervisor logs the outcome of what it is sent."""
        has_config = "config" in self.args
        say(f"Reading {self.args.config if has_config else 'the files of the models'} again.")
        try:
            prepared = prepare_again(
                read_settings(self.args) if has_config else self.running.given, self.running
            )
            if self.cluster.change(prepared.settings):
                self.running = prepared
        except Exception as error:
            is_expected = isinstance(error, ClusterError | ModelError | UsageError)
            complain(f"{REFUSED} {error if is_expected else repr(error)}")


def _greet(prepared: Prepared, seconds: float, has_keys: bool, show: Callable[[str], None]) -> None:
    settings = prepared.settings
    assert settings.listen
    names = [model.served_name for model in settings.models]
    say(f"Serving {', '.join(names)} after {seconds:.0f} s. Ctrl-C stops it.")
    say(f"Open {base_url(settings.listen)}/ in a browser, or try:")
    route = next(iter(prepared.routes.values()))
    show(curl_line(settings.listen, names[0], route) + (_KEY_HEADER if has_keys else ""))


def _print(line: str) -> None:
    with suppress(OSError):  # the service outlives its reader
        print(line, flush=True)


def curl_line(address: Address, name: str, route: Route) -> str:
    body = {"model": name} | _EXAMPLES[route]
    url = f"{base_url(address)}/v1/{route}"
    return shlex.join(["curl", url, "-H", "Content-Type: application/json", "-d", json.dumps(body)])
