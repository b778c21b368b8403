"""`gemma-serve batch`: answer every row of a file."""

import argparse
import asyncio
import json
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from deployments.ray_adapter.local_cluster import LocalCluster
from deployments.router.listener import free_port
from deployments.settings import Address, ModelSettings, Settings
from serve_app.api.auth import KEY_VARIABLE
from serve_app.batch.errors import JobError
from serve_app.batch.job import Source, identify, run_job
from serve_app.batch.output import Outcome, claim
from serve_app.batch.recipe import Recipe
from serve_app.batch.rows import column_name
from serve_app.batch.service import Service
from serve_app.cli.console import INTERRUPTED, UsageError, say
from serve_app.cli.flags import add_adapters, count
from serve_app.cli.launch import BUILDER, DEFAULT_MODEL, base_url, signals_interrupt, wait_until_healthy
from serve_app.cli.preflight import prepare_model

_SOME_ROWS_FAILED = 3


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("batch", help="answer every row of a file")
    parser.set_defaults(run=run)
    flag = parser.add_argument
    flag("input", type=Path, metavar="INPUT", help="JSONL, CSV, or text with one prompt a line")
    flag("-o", "--output", type=Path, required=True, help="JSONL; the same command again continues it")
    flag("--url", help="of a running service (default: start one for this job)")
    flag("--model", metavar="M", help="to start (default: 270m), or to use of those at --url")
    add_adapters(parser, "to answer with")
    flag("--api-key", metavar="KEY", help="of the service (default: $GEMMA_SERVE_API_KEY)")
    flag("--max-tokens", type=count, metavar="N", help="the longest reply")
    flag("--system", metavar="TEXT", help="a system message for every row")
    flag("--template", default="{prompt}", metavar="TEXT", help="the prompt, with {column} for a row's cell")
    flag(
        "--image",
        action="append",
        default=[],
        metavar="COLUMN",
        help="with the path of an image to show; may be repeated",
    )
    flag("--schema", type=Path, metavar="FILE", help="a JSON schema that every reply must follow")
    flag("--retry", action="store_true", help="redo only the failed and cut-off rows of a finished job")
    flag("--concurrency", type=count, metavar="N", help="requests at once (default: 128, or 16 with --image)")
    flag("--encoding", metavar="NAME", help="of INPUT, if it is neither UTF-8 nor UTF-16")


def run(args: argparse.Namespace) -> None:
    try:
        with signals_interrupt():
            tally = _run(args)
    except JobError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot use {error.filename or args.output}: {error.strerror}") from None
    except KeyboardInterrupt:
        say("Stopped. The same command goes on from here.")
        raise SystemExit(INTERRUPTED) from None
    say(
        f"{args.output} has {tally.total()} rows: {tally['answered']} answered, "
        f"{tally['cut off']} cut off, {tally['failed']} failed."
    )
    if tally["cut off"] or tally["failed"]:
        say("To redo only those, add --retry" + (" and a larger --max-tokens." if tally["cut off"] else "."))
    if tally["failed"]:
        raise SystemExit(_SOME_ROWS_FAILED)


def _run(args: argparse.Namespace) -> Counter[Outcome]:
    recipe = Recipe(
        args.template,
        args.system,
        _read_schema(args.schema),
        args.max_tokens,
        images=tuple(map(column_name, args.image)),
        folder=args.input.parent,
    )
    if not recipe.columns:
        raise UsageError("--template names no column: put one in braces, as in 'Translate: {text}'")
    key = (args.api_key or os.environ.get(KEY_VARIABLE, "")).strip()
    if not key.isprintable():
        raise UsageError("the API key has a line break or a control character in it: give one key")
    source = Source(args.input, recipe, args.encoding)
    if len(args.adapters) > (0 if args.url else 1):
        raise UsageError(
            "a job takes one --adapter; or, with --url, the name of one that is served as --model"
        )
    if args.url:
        if not args.url.startswith(("http://", "https://")):
            raise UsageError("--url must start with http:// or https://, as in http://127.0.0.1:8000")
        settings, model = None, asyncio.run(_served_model(Service(args.url, key), args.model))
    else:
        settings = _own_settings(args.model, args.adapters)
        model = next(iter(settings.models[0].adapters), settings.models[0].served_name)
        key = os.environ[KEY_VARIABLE] = secrets.token_hex()  # the service is this job's alone
    with claim(args.output, identify(source, recipe, model), ("max_tokens",) if args.retry else ()) as output:
        tally = output.tally()
        done, total = tally.total(), source.count
        if args.retry:
            if done < total:
                raise UsageError(f"{args.output} has {done} of {total} rows: finish it without --retry first")
            done, total = 0, total - tally["answered"]
            limit = args.max_tokens or output.job["max_tokens"]
            recipe = replace(recipe, max_tokens=limit, raises_limits=bool(args.max_tokens))
        if done == total:
            return tally
        with (
            _own_service(settings) if settings else nullcontext(args.url) as url,
            # Rows finish in bursts, so the time left comes from the whole run's average.
            tqdm(total=total, initial=done, unit="row", smoothing=0, disable=None) as bar,
        ):
            service = Service(url, key)
            concurrency = args.concurrency or (16 if args.image else 128)
            asyncio.run(run_job(source, recipe, output, service, concurrency, args.retry, bar.update))
        return output.tally()


async def _served_model(service: Service, wanted: str | None) -> str:
    async with service:
        return await service.choose_model(wanted)


def _own_settings(name: str | None, adapters: dict[str, str]) -> Settings:
    model = ModelSettings.model_validate({"model": name} if name else DEFAULT_MODEL)
    # The output remembers this name, so that no other pair can continue it.
    model = model.model_copy(
        update={"adapters": {f"{model.served_name}+{own}": adapters[own] for own in adapters}}
    )
    return Settings(models=[prepare_model(model, may_fall_back=not name).settings])


@contextmanager
def _own_service(settings: Settings) -> Iterator[str]:
    address = Address(port=free_port())
    say("Starting Ray, then loading and compiling the model ...")
    with LocalCluster(BUILDER, settings.model_copy(update={"listen": address})) as cluster:
        next(stage for stage in cluster.stages() if stage == "ready")
        wait_until_healthy(address)
        yield base_url(address)


def _read_schema(path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    try:
        schema = json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"--schema {path} is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise UsageError(f'--schema {path} must hold an object, such as {{"type": "object"}}')
    return schema
