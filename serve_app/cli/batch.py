"""`gemma-serve batch`: answer every row of a file, or every file of a folder."""

import argparse
import asyncio
import csv
import json
import os
import secrets
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from deployments.ray_adapter.local_cluster import LocalCluster
from deployments.router.listener import free_port
from deployments.settings import Address, ModelSettings, Settings
from gemma_engine.types import USUAL_PREFIX_TOKENS
from serve_app.api.keyring import KEY_VARIABLE
from serve_app.batch import cells, format_1
from serve_app.batch.errors import JobError
from serve_app.batch.folder import folder_rows, holds_documents
from serve_app.batch.job import check_files, identify, run_job
from serve_app.batch.output import Outcome, Output, claim, count_rows
from serve_app.batch.recipe import Recipe, unwrapped
from serve_app.batch.row import column_name, filled
from serve_app.batch.rows import read_rows
from serve_app.batch.service import Service
from serve_app.batch.source import Source
from serve_app.batch.state import State, read_state, state_path
from serve_app.batch.table import SUFFIXES, check_replaceable, check_table, write_table
from serve_app.cli.console import INTERRUPTED, UsageError, counted, say
from serve_app.cli.flags import add_engine_options, add_today, count
from serve_app.cli.launch import BUILDER, DEFAULT_MODEL, base_url, signals_interrupt, wait_until_healthy
from serve_app.cli.preflight import holding_address
from serve_app.cli.preparation import Memory, prepare
from serve_app.media.documents import PAGE_DETAILS

_SOME_ROWS_FAILED = 3
_SAMPLING = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), float),
    **dict.fromkeys(("top_k", "seed"), int),
}


class _Target(NamedTuple):
    """What answers the rows."""

    model: str
    key: str
    to_start: Settings | None = None  # a service of the job's own
    today: str | None = None  # at a service that is running


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("batch", help="answer every row of a file, or every file of a folder")
    parser.set_defaults(run=run)
    flag = parser.add_argument
    flag(
        "input",
        type=Path,
        metavar="INPUT",
        help="a workbook, CSV, Parquet, JSONL, a prompt to a line, or a folder",
    )
    flag(
        "--table", type=Path, metavar="FILE", help="a .csv or .xlsx with the input's columns and the answers"
    )
    flag("--overwrite", action="store_true", help="let the table replace a file that this job did not write")
    flag("-o", "--output", type=Path, help="JSONL, which the same command continues (default: TABLE.jsonl)")
    flag("--sheet", metavar="NAME", help="of a workbook (default: the one that has the columns)")
    flag("--url", help="of a running service (default: start one for this job)")
    flag("--model", metavar="M", help="to start (default: 270m), or to use of those at --url")
    add_engine_options(parser, "adapters")
    flag("--api-key", metavar="KEY", help="of the service (default: $GEMMA_SERVE_API_KEY)")
    flag("--max-tokens", type=count, metavar="N", help="the longest reply")
    flag("--system", metavar="TEXT", help="a system message for every row")
    flag("--template", metavar="TEXT", help="the prompt, with {column} for a row's cell")
    flag(
        "--file",
        "--image",
        action="append",
        default=[],
        metavar="COLUMN",
        help="with the path of a PDF, picture, recording, Word or text file; may be repeated",
    )
    flag(
        "--detail",
        choices=PAGE_DETAILS,
        default="auto",
        help="of pictures, and which pages of a PDF are shown as such",
    )
    flag("--schema", type=Path, metavar="FILE", help="a JSON schema for every reply, which is then greedy")
    flag(
        "--choices", type=_choices, default=(), metavar="A,B,C", help="classify each row, with probabilities"
    )
    for name, kind in _SAMPLING.items():
        flag(f"--{name.replace('_', '-')}", type=kind, metavar="N", help="as in the API")
    flag("--stop", action="append", metavar="TEXT", help="ends a reply; may be repeated")
    add_today(parser, "the service's, on the day that the job begins")
    flag("--retry", action="store_true", help="redo only the failed and cut-off rows of a finished job")
    flag("--concurrency", type=count, metavar="N", help="requests at once (default: 128, or 16 with files)")
    flag(
        "--encoding",
        type=_encoding,
        metavar="NAME",
        help="of INPUT and files of text, if it is neither UTF-8 nor UTF-16",
    )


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
        f"{args.output} has {counted(tally.total(), 'row')}: {tally['answered']} answered, "
        f"{tally['cut off']} cut off, {tally['failed']} failed."
    )
    if tally["cut off"] or tally["failed"]:
        say("To redo only those, add --retry" + (" and a larger --max-tokens." if tally["cut off"] else "."))
    if tally["failed"]:
        raise SystemExit(_SOME_ROWS_FAILED)


def _read_recipe(args: argparse.Namespace) -> Recipe:
    usual_template = "" if args.is_folder else "{prompt}"
    recipe = Recipe(
        usual_template if args.template is None else args.template,
        args.system,
        _read_schema(args.schema),
        args.max_tokens,
        file_columns=tuple(map(column_name, args.file)),
        folder=args.input.parent,
        detail=args.detail,
        encoding=args.encoding,
        sampling={name: value for name in (*_SAMPLING, "stop") if (value := getattr(args, name)) is not None},
        choices=args.choices,
    )
    if args.is_folder and (args.file or args.sheet):
        raise UsageError("each file of a folder is a row already: leave out --file and --sheet")
    if not (recipe.columns or args.is_folder):
        raise UsageError("--template names no column: put one in braces, as in 'Translate: {text}'")
    if recipe.choices and (args.schema or args.max_tokens or recipe.sampling):
        raise UsageError("--choices writes no reply, so it takes no --schema, --max-tokens or sampling")
    return recipe


def _run(args: argparse.Namespace) -> Counter[Outcome]:
    args.is_folder = holds_documents(args.input)
    recipe = _read_recipe(args)
    read_cell = cells.read_cell
    if not (args.output or args.table):
        raise UsageError("say where the answers go: --table answers.xlsx, or -o answers.jsonl")
    args.output = args.output or Path(f"{args.table}.jsonl")
    begun = read_state(args.output)
    if not begun and args.output.suffix.lower() in (*SUFFIXES, ".xls", ".tsv"):
        raise UsageError(
            f"-o writes JSON lines, not a spreadsheet: use --table, or -o {args.output.stem}.jsonl"
        )
    if begun and begun.begun_in == 1:
        recipe = replace(recipe, extracts_greedily=False)
        read_cell = format_1.read_cell
    source = _open_source(args, recipe, read_cell)
    if args.table:
        check_table(args.table, source, (args.input, args.output))
        if not args.overwrite:
            check_replaceable(args.table, begun.tables if begun else ())

    is_finished = begun and count_rows(args.output) == source.count
    target = _choose_target(args, begun.job["model"] if begun and is_finished else None)
    today = str(args.today or (begun and begun.today) or target.today or date.today())
    wanted = State(identify(source, recipe, target.model), today)
    with claim(args.output, wanted, may_differ=("max_tokens",) if args.retry else ()) as output:
        if recipe.file_columns or args.is_folder:
            check_files(source, recipe, output)
        _answer_rows(args, source, recipe, output, target)
        if args.table:
            write_table(args.table, source, recipe, output, args.overwrite)
            say(f"Wrote {args.table}.")
        return output.tally()


def _open_source(args: argparse.Namespace, recipe: Recipe, read_cell: cells.CellReader) -> Source:
    path = args.input
    if args.is_folder:
        own_files = [args.output, state_path(args.output), *filter(None, (args.table, args.schema))]
        rows = folder_rows(path, own_files)
        return Source(path, recipe, lambda: rows)
    if not path.is_file():
        raise JobError(
            f"{path} is not a file or a folder: name one, and save a pipe's output to a file first"
        )
    return Source(
        path, recipe, partial(read_rows, path, recipe.columns, args.encoding, args.sheet, read_cell)
    )


def _choose_target(args: argparse.Namespace, finished_model: str | None) -> _Target:
    """A finished job needs no service, not even to tell the model's name."""
    key = (args.api_key or os.environ.get(KEY_VARIABLE, "")).strip()
    if not key.isprintable():
        raise UsageError("the API key has a line break or a control character in it: give one key")
    if len(args.adapters) > (0 if args.url else 1):
        raise UsageError(
            "a job takes one --adapter; or, with --url, the name of one that is served as --model"
        )
    if finished_model and args.model in (None, finished_model) and not (args.retry or args.adapters):
        return _Target(finished_model, key)
    if args.url:
        if not args.url.startswith(("http://", "https://")):
            raise UsageError("--url must start with http:// or https://, as in http://127.0.0.1:8000")
        entry = asyncio.run(_served_model(Service(args.url, key), args.model))
        return _Target(entry["id"], key, today=entry.get("today"))
    settings = _own_settings(args.model, args.adapters)
    key = os.environ[KEY_VARIABLE] = secrets.token_hex()  # the service is this job's alone
    return _Target(next(iter(settings.models[0].adapters), settings.models[0].served_name), key, settings)


def _answer_rows(
    args: argparse.Namespace, source: Source, recipe: Recipe, output: Output, target: _Target
) -> None:
    tally = output.tally()
    done = tally.total()
    total = source.count
    if args.retry:
        if done < total:
            raise UsageError(f"{args.output} has {done} of {total} rows: finish it without --retry first")
        done = 0
        total -= tally["answered"]
        limit = args.max_tokens or output.state.job["max_tokens"]
        recipe = replace(recipe, max_tokens=limit, raises_limits=bool(args.max_tokens))
    if done == total:
        return
    with (
        _own_service(target.to_start) if target.to_start else nullcontext(args.url) as url,
        # Rows finish in bursts, so the time left comes from the whole run's average.
        tqdm(total=total, initial=done, unit="row", smoothing=0, disable=None) as bar,
    ):
        service = Service(url, target.key)
        concurrency = args.concurrency or (16 if args.file or args.is_folder else 128)
        num_kept = asyncio.run(run_job(source, recipe, output, service, concurrency, args.retry, bar.update))
    if num_kept:
        say(
            f"The cut-off reply stays in {counted(num_kept, 'row')}: the retry failed, or was cut off sooner."
        )


async def _served_model(service: Service, wanted: str | None) -> dict[str, Any]:
    async with service:
        return await service.choose_model(wanted)


def _own_settings(name: str | None, adapters: dict[str, str]) -> Settings:
    model = ModelSettings.model_validate({"model": name} if name else DEFAULT_MODEL)
    # The output remembers this name, so that no other pair can continue it.
    named = {f"{model.served_name}+{own}": adapters[own] for own in adapters}
    # No row comes again, so it would be of no use to fill the machine with them.
    model = model.model_copy(update={"adapters": named, "prefix_cache_tokens": USUAL_PREFIX_TOKENS})
    given = Settings(models=[model])
    return prepare(given, Memory.now(given), fills_machine=True, may_fall_back=not name).settings


@contextmanager
def _own_service(settings: Settings) -> Iterator[str]:
    address = Address(port=free_port())
    say("Starting Ray, then loading and compiling the model ...")
    settings = settings.model_copy(update={"listen": address})
    with holding_address(address), LocalCluster(BUILDER, on_log=_show_warning) as cluster:
        next(stage for stage in cluster.stages(settings) if stage == "ready")
        wait_until_healthy(address)
        yield base_url(address)


def _show_warning(entry: dict[str, Any]) -> None:
    if entry["level"] != "INFO":
        tqdm.write(entry["message"], sys.stderr)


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


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding of text, as cp1252 is") from None
    return name


def _choices(text: str) -> tuple[str, ...]:
    """As a line of CSV, so that quotes can keep a comma."""
    names = tuple(filled(next(csv.reader([text.replace("\n", " ")], skipinitialspace=True))))
    if len(set(names)) < max(2, len(names)):
        raise argparse.ArgumentTypeError("give two or more different options, with commas between")
    return names
