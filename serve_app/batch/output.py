"""The output file, which is also the record of progress: its whole lines are the rows that are done.

Each row's `id` ties it to its job and to its place. A retry writes a second file, which replaces the output
in one rename.
"""

import fcntl
import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal, TextIO

from serve_app.batch.errors import JobError
from serve_app.batch.recipe import digest
from serve_app.batch.state import START_AGAIN, State, append, clear, read_state, state_path

Outcome = Literal["answered", "cut off", "failed"]


def outcome(record: dict[str, Any]) -> Outcome:
    if record["error"]:
        return "failed"
    body = record["response"]["body"]
    choices = body.get("choices", [body])  # a transcript has the reason itself
    return "cut off" if any(choice.get("finish_reason") == "length" for choice in choices) else "answered"


def is_worse(new: dict[str, Any], old: dict[str, Any]) -> bool:
    """Whether a row would lose by its retry: a failure has no text, and a reply may be cut off sooner."""

    def merit(record: dict[str, Any]) -> float:
        match outcome(record):
            case "failed":
                return -1
            case "cut off":
                usage = record["response"]["body"].get("usage", {})
                return usage.get("completion_tokens") or usage.get("output_tokens", 0)  # a transcript's
        return math.inf

    return merit(new) < merit(old)


def write(file: BinaryIO, record: dict[str, Any]) -> None:
    file.write(json.dumps(record).encode() + b"\n")
    file.flush()


class Output:
    def __init__(self, path: Path, state: State, state_file: TextIO) -> None:
        self.path = path
        self.state = state
        self._state_file = state_file
        self._tag = digest(state.job)[:16]
        self._draft = path.with_name(f".{path.name}.retry-{self._tag}")

    def row_id(self, number: int) -> str:
        return f"batch_req_{self._tag}_{number}"

    def records(self) -> Iterator[dict[str, Any]]:
        return self._records(self.path)

    def tally(self) -> Counter[Outcome]:
        return Counter(map(outcome, self.records()))

    def note_table(self, table_digest: str) -> None:
        if table_digest not in self.state.tables:
            self.state = replace(self.state, tables=(*self.state.tables, table_digest))
            append(self._state_file, self.state)

    @contextmanager
    def appending(self) -> Iterator[BinaryIO]:
        with self.path.open("ab") as file:
            yield file
            os.fsync(file.fileno())

    @contextmanager
    def rewriting(self) -> Iterator[BinaryIO]:
        """A file for new versions of the rows, from the first. Those that it does not reach are kept."""
        try:
            with self._draft.open("wb") as file:
                self._draft.chmod(self.path.stat().st_mode)
                yield file
        finally:
            self._adopt_draft()

    def recover(self, is_new: bool) -> None:
        """Tidy up after a kill."""
        if is_new:
            self._draft.unlink(missing_ok=True)
        self.path.touch()
        self._trim(self.path)
        self._adopt_draft()

    def _adopt_draft(self) -> None:
        if not self._draft.exists():
            return
        redone = self._trim(self._draft)
        with self._draft.open("ab") as draft, self.path.open("rb") as old:
            draft.writelines(islice(old, redone, None))
            draft.flush()
            os.fsync(draft.fileno())
        self._draft.replace(self.path)

    def _trim(self, path: Path) -> int:
        """Drop a last line that was cut short, once all is known to be this job's. Counts the rest."""
        count = sum(1 for _ in self._records(path))
        with path.open("r+b") as file:
            end = sum(map(len, islice(file, count)))
            opening = json.dumps({"id": self.row_id(count + 1)}).encode()[:-1]
            # A power cut can leave zeros in place of the last bytes.
            if not opening.startswith(file.read(len(opening)).rstrip(b"\0")):
                raise self._foreign(path, count + 1)
            file.truncate(end)
        return count

    def _records(self, path: Path) -> Iterator[dict[str, Any]]:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return
                try:
                    record = json.loads(line)
                except ValueError:
                    record = None
                if not isinstance(record, dict) or record.get("id") != self.row_id(number):
                    raise self._foreign(path, number)
                yield record

    def _foreign(self, path: Path, number: int) -> JobError:
        return JobError(f"line {number} of {path} is not what this job wrote there: {START_AGAIN}")


@contextmanager
def claim(path: Path, wanted: State, may_differ: tuple[str, ...] = ()) -> Iterator[Output]:
    """Hold the output for this job alone. It must be empty, or have been started by the same job."""
    with state_path(path).open("a+", errors="replace") as state_file:
        try:
            fcntl.flock(state_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(f"another run is writing {path}: wait for it, or choose another -o") from None
        if begun := read_state(path):
            _check_same_job(path, begun, wanted, may_differ)
        else:
            clear(state_file)
            append(state_file, wanted)
        output = Output(path.resolve(), begun or wanted, state_file)
        output.recover(is_new=not begun)
        yield output


def count_rows(path: Path) -> int:
    with path.open("rb") as file:
        return sum(line.endswith(b"\n") for line in file)


def _check_same_job(path: Path, begun: State, wanted: State, may_differ: tuple[str, ...]) -> None:
    old, new = (state.job | {"today": state.today} for state in (begun, wanted))
    if changed := [name for name in new | old if name not in may_differ and old.get(name) != new.get(name)]:
        hint = "add --retry to redo only its failed and cut-off rows, " if changed == ["max_tokens"] else ""
        names = " and ".join(name if name == "input" else "--" + name.replace("_", "-") for name in changed)
        raise JobError(f"{path} belongs to a job with another {names}: {hint}{START_AGAIN}")
