"""`gemma-serve ps` and `gemma-serve cancel`: what a running service is doing, and stopping one request."""

import argparse
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException
from urllib.parse import quote

from pydantic import ValidationError

from deployments.router.status import ModelStatus, RequestStatus, Status
from serve_app.api.keyring import KEY_VARIABLE
from serve_app.cli.console import UsageError, print_table, readable_size

TIMEOUT_S = 30


def add_parser(commands: argparse._SubParsersAction) -> None:
    ps = commands.add_parser("ps", help="show a running service's models and requests")
    ps.set_defaults(run=show)
    ps.add_argument("--json", action="store_true", help="print all of it, for programs")
    cancel = commands.add_parser("cancel", help="end requests that `ps` shows")
    cancel.set_defaults(run=cancel_requests)
    cancel.add_argument("ids", nargs="+", metavar="ID")
    for parser in (ps, cancel):
        parser.add_argument("--url", default="http://127.0.0.1:8000", help="(default: %(default)s)")
        parser.add_argument(
            "--api-key", metavar="K", help=f"one with admin=true; {KEY_VARIABLE} keeps it from other users"
        )


def show(args: argparse.Namespace) -> None:
    try:
        status = Status.model_validate_json(_ask(args, "GET", "status"))
    except ValidationError:
        raise UsageError(f"what answers at {args.url} is not this release of gemma-serve") from None
    if args.json:
        print(status.model_dump_json(indent=2))
        return
    head = "MODEL", "STATE", "REPLICA", "MEMORY", "CACHE", "IN USE", "CACHED TOKENS", "RUNNING", "ADAPTERS"
    print_table([head, *(row for model in status.models for row in _model_rows(model))])
    for model in status.models:
        if model.fault:
            print(f"\n{model.name} cannot start: {model.fault}")
    if status.is_changing:
        print("\nNew settings are being applied.")
    if status.refusal:
        print(f"\nThe latest settings were refused: {status.refusal}")
    if status.requests:
        print()
        columns = "ID", "KEY", "MODEL", "PHASE", "PROMPT READ", "GENERATED", "AGE"
        print_table([columns, *map(_request_row, status.requests)])
    else:
        print("\nNo request is under way.")


def cancel_requests(args: argparse.Namespace) -> None:
    """One that has just ended does not keep the others from being cancelled."""
    faults = []
    for id in args.ids:
        try:
            _ask(args, "DELETE", f"requests/{quote(id, safe='')}")
            print(f"Cancelled {id}.")
        except UsageError as error:
            faults.append(str(error))
    if faults:
        raise UsageError("; ".join(dict.fromkeys(faults)))


def _model_rows(model: ModelStatus) -> Iterator[tuple[str, ...]]:
    adapters = ", ".join(model.adapters)
    if not model.replicas:
        yield model.name, model.state, *["-"] * 6, adapters
    for each in model.replicas:
        sizes = map(readable_size, (each.memory_bytes, each.cache_bytes))
        running = f"{each.running} + {each.waiting} waiting" if each.waiting else str(each.running)
        use = f"{each.cache_in_use:.0%}", f"{each.cached_tokens:,}", running
        yield model.name, model.state, each.id, *sizes, *use, adapters


def _request_row(request: RequestStatus) -> tuple[str, ...]:
    prompt = f"{request.read_tokens:,} of {request.prompt_tokens:,}" if request.prompt_tokens else "-"
    progress = request.phase, prompt, f"{request.completion_tokens:,}", f"{request.age_s:,.1f} s"
    return request.id, request.key_name, request.model or "-", *progress


def _ask(args: argparse.Namespace, method: str, route: str) -> bytes:
    if not args.url.startswith(("http://", "https://")):
        raise UsageError("--url must start with http:// or https://, as in http://127.0.0.1:8000")
    key = (args.api_key or os.environ.get(KEY_VARIABLE, "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("the API key has a line break or another stray character in it: give one key")
    url = f"{args.url.rstrip('/').removesuffix('/v1')}/admin/{route}"
    request = urllib.request.Request(url, method=method)
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=TIMEOUT_S) as response:
            return response.read()
    except urllib.error.HTTPError as error:
        raise UsageError(_explain(error)) from None
    except (OSError, ValueError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise UsageError(f"no service answers at {args.url} ({reason}): check --url") from None


def _explain(error: urllib.error.HTTPError) -> str:
    if error.code == 401:
        return f"the API key is missing or wrong: put one that has admin=true in {KEY_VARIABLE}"
    with suppress(ValueError, LookupError, TypeError):
        return json.loads(error.read())["error"]["message"]
    return f"{error.url} answers {error.code} {error.reason}: check --url"
