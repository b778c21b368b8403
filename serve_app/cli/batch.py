"""`gemma-serve batch`: answer every row of a file."""

import argparse
import asyncio
import csv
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
from serve_app.batch.job import identify, run_job
from serve_app.batch.output import Outcome, claim, finished_with
from serve_app.batch.recipe import Recipe, unwrapped
from serve_app.batch.row import column_name, filled
from serve_app.batch.service import Service
from serve_app.batch.source import Source
from serve_app.batch.table import SUFFIXES, check_table, write_table
from serve_app.cli.console import INTERRUPTED, UsageError, say
from serve_app.cli.flags import add_adapters, count
from serve_app.cli.launch import BUILDER, DEFAULT_MODEL, base_url, signals_interrupt, wait_until_healthy
from serve_app.cli.preflight import prepare_model

_SOME_ROWS_FAILED = 3
_SAMPLING = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), float),
    **dict.fromkeys(("top_k", "seed"), int),
}


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("batch", help="answer every row of a file")
    parser.set_defaults(run=run)
    flag = parser.add_argument
    flag("input", type=Path, metavar="INPUT", help="a workbook, CSV, Parquet, JSONL, or a prompt to a line")
    flag(
        "--table", type=Path, metavar="FILE", help="a .csv or .xlsx with the input's columns and the answers"
    )
    flag("-o", "--output", type=Path, help="JSONL, which the same command continues (default: TABLE.jsonl)")
    flag("--sheet", metavar="NAME", help="of a workbook (default: the one that has the columns)")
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
    flag(
        "--choices", type=_choices, default=(), metavar="A,B,C", help="classify each row, with probabilities"
    )
    for name, kind in _SAMPLING.items():
        flag(f"--{name.replace('_', '-')}", type=kind, metavar="N", help="as in the API")
    flag("--stop", action="append", metavar="TEXT", help="ends a reply; may be repeated")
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


def _read_recipe(args: argparse.Namespace) -> Recipe:
    recipe = Recipe(
        args.template,
        args.system,
        _read_schema(args.schema),
        args.max_tokens,
        images=tuple(map(column_name, args.image)),
        folder=args.input.parent,
        sampling={name: value for name in (*_SAMPLING, "stop") if (value := getattr(args, name)) is not None},
        choices=args.choices,
    )
    if not recipe.columns:
        raise UsageError("--template names no column: put one in braces, as in 'Translate: {text}'")
    if recipe.choices and (args.schema or args.max_tokens or args.image or recipe.sampling):
        raise UsageError(
            "--choices writes no reply, so it takes no --schema, --max-tokens, --image or sampling"
        )
    return recipe


def _run(args: argparse.Namespace) -> Counter[Outcome]:
    recipe = _read_recipe(args)
    if not (args.output or args.table):
        raise UsageError("say where the answers go: --table answers.xlsx, or -o answers.jsonl")
    args.output = args.output or Path(f"{args.table}.jsonl")
    if args.output.suffix.lower() in (*SUFFIXES, ".xls", ".tsv"):
        say(f"Warning: {args.output} will hold JSON lines. For a spreadsheet, use --table.")
    key = (args.api_key or os.environ.get(KEY_VARIABLE, "")).strip()
    if not key.isprintable():
        raise UsageError("the API key has a line break or a control character in it: give one key")
    source = Source(args.input, recipe, args.encoding, args.sheet)
    if args.table:
        check_table(args.table, source, (args.input, args.output))
    if len(args.adapters) > (0 if args.url else 1):
        raise UsageError(
            "a job takes one --adapter; or, with --url, the name of one that is served as --model"
        )
    finished = None if args.retry or args.adapters else finished_with(args.output, source.count)
    if finished and args.model in (None, finished):
        settings, model = None, finished
    elif args.url:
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
        if done != total:
            with (
                _own_service(settings) if settings else nullcontext(args.url) as url,
                # Rows finish in bursts, so the time left comes from the whole run's average.
                tqdm(total=total, initial=done, unit="row", smoothing=0, disable=None) as bar,
            ):
                service, concurrency = Service(url, key), args.concurrency or (16 if args.image else 128)
                asyncio.run(run_job(source, recipe, output, service, concurrency, args.retry, bar.update))
        if args.table:
            write_table(args.table, source, recipe, output.records())
            say(f"Wrote {args.table}.")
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
    return unwrapped(schema)


def _choices(text: str) -> tuple[str, ...]:
    """As a line of CSV, so that quotes can keep a comma."""
    names = tuple(filled(next(csv.reader([text.replace("\n", " ")], skipinitialspace=True))))
    if len(set(names)) < max(2, len(names)):
        raise argparse.ArgumentTypeError("give two or more different options, with commas between")
    return names
