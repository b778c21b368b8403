"""A job: many rows under way at once, written in the order of the input."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from serve_app.batch.asking import Asker
from serve_app.batch.errors import JobError, RowError
from serve_app.batch.files import with_picture_read
from serve_app.batch.output import Output, is_worse, outcome, write
from serve_app.batch.recipe import Recipe, custom_id, digest, files_digest
from serve_app.batch.row import Row
from serve_app.batch.service import Service
from serve_app.batch.source import Source
from serve_app.batch.state import START_AGAIN

LOOKAHEAD = 16  # times the concurrency: how far the job runs ahead of a slow row

Record = dict[str, Any]


def identify(source: Source, recipe: Recipe, model: str) -> dict[str, Any]:
    """What makes two runs the same job. Text is there only as a digest, and newer keys only if used."""
    later = {
        "image": recipe.file_columns,
        "detail": recipe.detail != "auto" and recipe.detail,
        "choices": recipe.choices,
        **{name: [each] for name, each in recipe.sampling.items()},
    }
    return {
        "input": source.digest,
        "model": model,
        "template": digest(recipe.template),
        "system": digest(recipe.system),
        "schema": digest(recipe.schema),
        "max_tokens": recipe.max_tokens,
    } | {name: digest(value) for name, value in later.items() if value}


def check_files(source: Source, recipe: Recipe, output: Output) -> None:
    """The input names its files only by path, so next month's scans would get last month's answers."""
    for (_, row), record in zip(source.rows(), output.records(), strict=False):
        with suppress(RowError):  # a file that is gone contradicts no answer
            if "images_digest" in record and record["images_digest"] != files_digest(recipe.files_of(row)):
                named = row.path or f"the file that line {row.line} of the input names"
                raise JobError(
                    f"{output.path} has an answer for {named}, which has changed since: "
                    f"restore it, {START_AGAIN}"
                )


async def run_job(
    source: Source,
    recipe: Recipe,
    output: Output,
    service: Service,
    concurrency: int,
    retry: bool,
    on_row: Callable[[], object],
) -> int:
    """Answer the rows that the output lacks or, on a retry, those that failed or were cut off.

    Gives the count of rows that were left as they were, because their retry did worse.
    """
    slots = asyncio.Semaphore(concurrency)
    num_kept = 0

    async def redo(number: int, row: Row, old: Record) -> Record:
        nonlocal num_kept
        if outcome(old) == "answered":
            return old
        if is_worse(new := await answer(number, row), old):
            num_kept += 1
            return old
        return new

    async def answer(number: int, row: Row) -> Record:
        name = custom_id(row, number)
        response = None
        error = None
        identity = {}
        try:
            async with slots:  # first, since a body may hold files
                if files := recipe.files_of(row):
                    files = [await asyncio.to_thread(with_picture_read, file) for file in files]
                    identity = {"images_digest": await asyncio.to_thread(files_digest, files)}
                reply = await asker.ask(row, name, files)
            response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
            if reply.status != 200:
                error = reply.error | {"line": row.line}
        except RowError as fault:
            error = {"code": fault.code, "message": str(fault), "line": row.line}
        on_row()
        record = {"id": output.row_id(number), "custom_id": name, "response": response, "error": error}
        return record if error else record | identity

    async with service:
        asker = await Asker.of(service, recipe, output.state.job["model"], output.state.today)
        if retry:
            work = (redo(*row, old) for row, old in zip(source.rows(), output.records(), strict=True))
        else:
            work = (answer(*row) for row in islice(source.rows(), output.tally().total(), None))
        with output.rewriting() if retry else output.appending() as file:
            await _in_order(work, concurrency * LOOKAHEAD, lambda record: write(file, record))
    return num_kept


async def _in_order(
    work: Iterable[Coroutine[Any, Any, Record]], window: int, deliver: Callable[[Record], None]
) -> None:
    """Run up to `window` coroutines at once, and deliver their results in order. A failure ends them all."""
    pending: deque[asyncio.Task[Record]] = deque()
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in work:
                pending.append(group.create_task(coroutine))
                if len(pending) == window:
                    deliver(await pending.popleft())
            while pending:
                deliver(await pending.popleft())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
