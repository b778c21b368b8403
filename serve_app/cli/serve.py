"""`gemma-serve serve`: one model on a private Ray, until Ctrl-C."""

import argparse
import json
import os
import shlex
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ByteSize, ValidationError

from deployments.ray_adapter.local_cluster import LocalCluster
from deployments.settings import Address, ModelSettings, Settings
from deployments.sizing import router_bytes, share_cores
from gemma_engine.system.memory import available_memory
from gemma_engine.types import EngineOptions
from serve_app.api.keyring import KEY_VARIABLE
from serve_app.cli.config_file import read_config
from serve_app.cli.console import UsageError, say
from serve_app.cli.flags import add_engine_options, add_today, explain, given_fields
from serve_app.cli.launch import BUILDER, DEFAULT_MODEL, base_url, signals_interrupt, wait_until_healthy
from serve_app.cli.preflight import PreparedModel, Task, check_address, check_keys, prepare_model

_KEY_HEADER = f' -H "Authorization: Bearer ${KEY_VARIABLE}"'
_EXAMPLES: dict[Task, dict[str, Any]] = {
    "chat/completions": {"max_tokens": 32, "messages": [{"role": "user", "content": "Why is the sky blue?"}]},
    "completions": {"max_tokens": 32, "prompt": "The sky is blue because"},
    "embeddings": {"input": "The sky is blue."},
    "decisions": {
        "input": "It is raining.",
        "questions": [{"type": "predicate", "instructions": "Is it wet?"}],
    },
}


def add_parser(commands: argparse._SubParsersAction) -> None:
    # A flag that is not given is left out, so that every default has one home: the settings.
    parser = commands.add_parser("serve", help="serve a model", argument_default=argparse.SUPPRESS)
    parser.set_defaults(run=run)

    def flag(owner: type[BaseModel], name: str, text: str, **options: Any) -> None:
        default = owner.model_fields[name.replace("-", "_")].default
        suffix = f" (default: {default})" if isinstance(default, str | int | float) else ""
        options.setdefault("metavar", "N")
        parser.add_argument(f"--{name}", help=text + suffix, **options)

    flag(
        ModelSettings,
        "model",
        "a size (270m, 1b, 4b, 12b, 27b, gemma-4-e2b, ...), a Hugging Face id, a Kaggle handle, a folder, "
        "a GGUF file, ollama:NAME, or random:SIZE (default: 270m at q8)",
        metavar="M",
    )
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="run that YAML, from `plan`, on this machine"
    )
    flag(ModelSettings, "name", "what requests call the model", metavar="ALIAS")
    parser.add_argument("--embedding-model", metavar="M", help="a second model, for /v1/embeddings")
    flag(Address, "host", "the address to listen on", metavar="HOST")
    flag(Address, "port", "the port to listen on")
    parser.add_argument(
        "--api-key", metavar="K", help=f"require this key; {KEY_VARIABLE} keeps it out of `ps`"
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


def read_settings(args: argparse.Namespace) -> Settings:
    model = given_fields(args, ModelSettings)
    if "positional_model" in args:
        if "model" in model:
            raise UsageError(f"there are two models, {args.positional_model} and {args.model}: give one")
        model["model"] = args.model = args.positional_model
    if "config" in args:
        if model or "embedding_model" in args:
            raise UsageError(
                f"with --config, set {next(iter(model), 'each model')} in {args.config}, under `models`"
            )
        fields = read_config(args.config)
    else:
        fields = {"models": [model if "model" in model else DEFAULT_MODEL | model], "listen": {}}
    if "embedding_model" in args:
        shared = {key: model[key] for key in ("ops", "threads") if key in model}
        fields["models"].append({"model": args.embedding_model} | shared)
    try:
        return Settings.model_validate(
            fields | given_fields(args, Settings) | {"listen": fields["listen"] | given_fields(args, Address)}
        )
    except ValidationError as error:
        fault = error.errors()[0]
        place = [str(part) for part in fault["loc"]]
        if "config" in args and place and place[-1] not in args:
            raise UsageError(f"{args.config}: {'.'.join(place)}: {fault['msg']}") from None
        raise explain(error) from None


def run(args: argparse.Namespace) -> None:
    with suppress(KeyboardInterrupt), signals_interrupt():
        _serve(args)
    say("Stopped.")


def _serve(args: argparse.Namespace) -> None:
    started = time.monotonic()
    settings = read_settings(args)
    assert settings.listen
    address = settings.listen
    check_address(address)
    if "api_key" in args:
        os.environ[KEY_VARIABLE] = args.api_key  # which Ray's processes inherit, and Ray never writes down
    has_keys = check_keys(settings)
    fills_machine = not any(name in args for name in ("config", "replicas", "threads"))
    if not fills_machine:
        settings = share_cores(settings)
    usual = router_bytes(available_memory())  # which every plan leaves room for
    settings = settings.model_copy(update={"router_bytes": settings.router_bytes or ByteSize(usual)})
    beyond_usual = max(0, (settings.router_bytes or usual) - usual)
    # The small one first, since the other's cache may take all that is left.
    others: list[PreparedModel] = []
    for each in settings.models[1:]:
        others.append(prepare_model(each, False, others, taken_bytes=beyond_usual))
    if "embedding_model" in args and any(other.task != "embeddings" for other in others):
        raise UsageError(f"{args.embedding_model} is not an embedding model")
    model, task, _ = prepare_model(
        settings.models[0],
        not ("model" in args or "config" in args),
        others,
        fills_machine,
        beyond_usual,
    )
    say("Starting Ray ...")
    with LocalCluster(
        BUILDER, settings.model_copy(update={"models": [model, *(other.settings for other in others)]})
    ) as cluster:
        for stage in cluster.stages():
            if stage == "ray":
                say(f"Loading and compiling the model ... (logs: {cluster.folder})")
                continue
            if stage == "drained":
                return
            wait_until_healthy(address)
            signal.signal(signal.SIGTERM, partial(_drain, cluster))
            say(f"Serving {model.served_name} after {time.monotonic() - started:.0f} s. Ctrl-C stops it.")
            say(f"Open {base_url(address)}/ in a browser, or try:")
            print(
                curl_line(address, model.served_name, task) + (_KEY_HEADER if has_keys else ""),
                flush=True,
            )


def curl_line(address: Address, name: str, task: Task) -> str:
    body = {"model": name} | _EXAMPLES[task]
    url = f"{base_url(address)}/v1/{task}"
    return shlex.join(["curl", url, "-H", "Content-Type: application/json", "-d", json.dumps(body)])


def _drain(cluster: LocalCluster, *_: object) -> None:
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))
    say("Finishing the requests under way. A second signal stops at once.")
    cluster.drain()
