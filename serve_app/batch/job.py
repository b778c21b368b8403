"""A job: many rows under way at once, written in the order of the input."""

import asyncio
import hashlib
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from serve_app.batch.errors import JobError, RowError
from serve_app.batch.output import Output, outcome, write
from serve_app.batch.recipe import CHAT, Recipe, custom_id, digest
from serve_app.batch.rows import Row, read_rows
from serve_app.batch.service import Service

LOOKAHEAD = 16  # times the concurrency: how far the job runs ahead of a slow row

Record = dict[str, Any]


class Source:
    """The input, read through once before any work, so that what is wrong with the file is said at once."""

    def __init__(self, path: Path, recipe: Recipe, encoding: str | None = None) -> None:
        if not path.is_file():
            raise JobError(f"{path} is not a file: name one, and save a pipe's output to a file first")
        self._path, self._columns, self._encoding = path, recipe.columns, encoding
        self._version = self._current_version()
        self.count = 0
        content, first_fault, usable = hashlib.sha256(), None, False
        for _, row in self.rows():
            self.count += 1
            content.update(digest([row.cells, bool(row.fault)]).encode())
            if not usable:
                try:
                    recipe.request(row, "", CHAT)
                    usable = True
                except RowError as error:
                    first_fault = first_fault or f" (line {row.line}: {error})"
        if not usable:
            raise JobError(f"{path} has no row that can be run{first_fault or ''}")
        self.digest = content.hexdigest()

    def rows(self) -> Iterator[tuple[int, Row]]:
        for numbered in enumerate(read_rows(self._path, self._columns, self._encoding), 1):
            self._check_unchanged()
            yield numbered
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise JobError(f"{self._path} changed while the job ran: restore it, or choose another -o")

    def _current_version(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


def identify(source: Source, recipe: Recipe, model: str) -> dict[str, Any]:
    """What makes two runs the same job. Text is there only as a digest."""
    return {
        "input": source.digest,
        "model": model,
        "template": digest(recipe.template),
        "system": digest(recipe.system),
        "schema": digest(recipe.schema),
        "max_tokens": recipe.max_tokens,
    } | ({"image": digest(recipe.images)} if recipe.images else {})


async def run_job(
    source: Source,
    recipe: Recipe,
    output: Output,
    service: Service,
    concurrency: int,
    retry: bool,
    on_row: Callable[[], object],
) -> None:
    """Answer the rows that the output lacks or, on a retry, those that failed or were cut off."""
    slots = asyncio.Semaphore(concurrency)
    model = output.job["model"]

    async def answer(number: int, row: Row, old: Record | None = None) -> Record:
        if old and outcome(old) == "answered":
            return old
        name = custom_id(row, number)
        response, error = None, None
        try:
            async with slots:  # first, since a body may hold images
                route, body = recipe.request(row, name, usual_route)
                reply = await service.post(route, body | {"model": model})
            response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
            if reply.status != 200:
                error = reply.error | {"line": row.line}
        except RowError as fault:
            error = {"code": fault.code, "message": str(fault), "line": row.line}
        on_row()
        return {"id": output.row_id(number), "custom_id": name, "response": response, "error": error}

    async with service:
        usual_route = await service.find_route(model, recipe)
        if retry:
            work = (answer(*row, old) for row, old in zip(source.rows(), output.records(), strict=True))
        else:
            work = (answer(*row) for row in islice(source.rows(), output.tally().total(), None))
        with output.rewriting() if retry else output.appending() as file:
            await _in_order(work, concurrency * LOOKAHEAD, lambda record: write(file, record))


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
