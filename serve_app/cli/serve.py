"""`gemma-serve serve`: one model on a private Ray, until Ctrl-C."""

import argparse
import http.client
import json
import shlex
import signal
import time
from contextlib import closing, suppress
from functools import partial
from typing import Any

from pydantic import BaseModel, ValidationError

from deployments.local_cluster import ClusterError, LocalCluster
from deployments.settings import Address, ModelSettings, Settings
from serve_app.cli.console import UsageError, say
from serve_app.cli.preflight import DEFAULT_MODEL, check_address, prepare_model

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_HEALTH_TIMEOUT_S = 120


def add_parser(commands: argparse._SubParsersAction) -> None:
    # A flag that is not given is left out, so that every default has one home: the settings.
    parser = commands.add_parser("serve", help="serve a model", argument_default=argparse.SUPPRESS)
    parser.set_defaults(run=run)

    def flag(owner: type[BaseModel], name: str, text: str, **options: Any) -> None:
        default = owner.model_fields[name.replace("-", "_")].default
        suffix = f" (default: {default})" if isinstance(default, str | int | float) else ""
        if "choices" not in options:
            options.setdefault("metavar", "N")
        parser.add_argument(f"--{name}", help=text + suffix, **options)

    flag(
        ModelSettings,
        "model",
        "a size (270m, 1b, 4b, 12b, 27b), a Hugging Face id, a Kaggle handle, a folder, a GGUF file, "
        f"or random:SIZE (default: {DEFAULT_MODEL} at q8)",
        metavar="M",
    )
    flag(ModelSettings, "name", "what requests call the model", metavar="ALIAS")
    flag(ModelSettings, "precision", "of the weights in memory", choices=("auto", "bf16", "q8", "q4"))
    flag(Address, "host", "the address to listen on", metavar="HOST")
    flag(Address, "port", "the port to listen on")
    flag(ModelSettings, "replicas", "copies of the model")
    flag(ModelSettings, "threads", "for each replica (default: an equal share of the cores)")
    flag(ModelSettings, "max-context", "tokens of prompt and reply (default: the model's, if memory allows)")
    flag(ModelSettings, "max-batch", "sequences running at once in each replica")
    flag(ModelSettings, "step-tokens", "tokens in one step; longer prompts are read in chunks")
    flag(ModelSettings, "cache-bytes", "each replica's attention cache, such as 4GiB", metavar="SIZE")
    flag(Settings, "max-queue", "requests that may wait beyond those running")
    flag(Settings, "request-timeout-s", "the longest that a request may take, waiting included")
    flag(Settings, "batch-size", "prompts that the router sends to a replica at once")
    flag(Settings, "batch-wait-ms", "how long a batch stays open while no replica is idle")
    flag(
        ModelSettings, "ops", "reference is plain JAX, and many times slower", choices=("native", "reference")
    )
    for name, text in {
        "screened-head": "always compute the whole output head",
        "speculation": "do not draft tokens from the prompt",
        "prefix-cache": "do not reuse earlier prompts' cache",
    }.items():
        parser.add_argument(f"--no-{name}", dest=name.replace("-", "_"), action="store_false", help=text)


def read_settings(args: argparse.Namespace) -> Settings:
    def given(owner: type[BaseModel]) -> dict[str, Any]:
        return {name: value for name, value in vars(args).items() if name in owner.model_fields}

    model = given(ModelSettings)
    if "model" not in model:
        model = {"model": DEFAULT_MODEL, "precision": "q8"} | model
    try:
        return Settings.model_validate(given(Settings) | {"models": [model], "listen": given(Address)})
    except ValidationError as error:
        fault = error.errors()[0]
        flag = "--" + str(fault["loc"][-1]).replace("_", "-")
        raise UsageError(f"{flag} cannot be {fault['input']!r}: {fault['msg']}") from None


def run(args: argparse.Namespace) -> None:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, _stop)
    try:
        _serve(args)
    finally:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)


def _serve(args: argparse.Namespace) -> None:
    started = time.monotonic()
    settings = read_settings(args)
    assert settings.listen
    address = settings.listen
    check_address(address)
    model, can_chat = prepare_model(settings.models[0], may_fall_back="model" not in args)
    say("Starting Ray ...")
    with LocalCluster("serve_app.app:build", settings.model_copy(update={"models": [model]})) as cluster:
        for stage in cluster.stages():
            if stage == "ray":
                say(f"Loading and compiling the model ... (logs: {cluster.folder})")
                continue
            if stage == "drained":
                say("Stopped.")
                return
            _wait_until_healthy(address)
            signal.signal(signal.SIGTERM, partial(_drain, cluster))
            say(
                f"Serving {model.served_name} after {time.monotonic() - started:.0f} s. Ctrl-C stops it. Try:"
            )
            print(curl_line(address, model.served_name, can_chat), flush=True)


def curl_line(address: Address, name: str, can_chat: bool) -> str:
    body: dict[str, Any] = {"model": name, "max_tokens": 32}
    if can_chat:
        route, body["messages"] = "chat/completions", [{"role": "user", "content": "Why is the sky blue?"}]
    else:
        route, body["prompt"] = "completions", "The sky is blue because"
    host = _reachable_host(address)
    url = f"http://{f'[{host}]' if ':' in host else host}:{address.port}/v1/{route}"
    return shlex.join(["curl", url, "-H", "Content-Type: application/json", "-d", json.dumps(body)])


def _reachable_host(address: Address) -> str:
    return {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(address.host, address.host)


def _wait_until_healthy(address: Address) -> None:
    """Serve reports success a moment before the router has heard from its replicas."""
    deadline = time.monotonic() + _HEALTH_TIMEOUT_S
    while time.monotonic() < deadline:
        connection = http.client.HTTPConnection(_reachable_host(address), address.port, timeout=10)
        with closing(connection), suppress(OSError):
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.05)
    raise ClusterError(f"the model has loaded, but port {address.port} does not answer GET /health with 200")


def _drain(cluster: LocalCluster, *_: object) -> None:
    signal.signal(signal.SIGTERM, _stop)
    say("Finishing the requests under way. A second signal stops at once.")
    cluster.drain()


def _stop(*_: object) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not interrupt the cleaning up
    raise KeyboardInterrupt
