"""The output file, which is also the record of progress: its whole lines are the rows that are done.

OUTPUT.job says which job the output belongs to, and is the lock. Each row's `id` ties it to that job and
to its place. A retry writes a second file, which replaces the output in one rename.
"""

import fcntl
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal, TextIO

from serve_app.batch.errors import JobError
from serve_app.batch.recipe import digest

FORMAT = 1  # covers OUTPUT.job, the digests in it, the rows' ids and the seeds

Outcome = Literal["answered", "cut off", "failed"]

_REMEDY = "choose another -o, or delete it to start again"


def outcome(record: dict[str, Any]) -> Outcome:
    if record["error"]:
        return "failed"
    choices = record["response"]["body"].get("choices", ())
    return "cut off" if any(choice.get("finish_reason") == "length" for choice in choices) else "answered"


def write(file: BinaryIO, record: dict[str, Any]) -> None:
    file.write(json.dumps(record).encode() + b"\n")
    file.flush()


class Output:
    def __init__(self, path: Path, job: dict[str, Any]) -> None:
        self.path = path
        self.job = job
        self._tag = digest(job)[:16]
        self._draft = path.with_name(f".{path.name}.retry-{self._tag}")

    def row_id(self, number: int) -> str:
        return f"batch_req_{self._tag}_{number}"

    def records(self) -> Iterator[dict[str, Any]]:
        return self._records(self.path)

    def tally(self) -> Counter[Outcome]:
        return Counter(map(outcome, self.records()))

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
        return JobError(f"line {number} of {path} is not what this job wrote there: {_REMEDY}")


@contextmanager
def claim(path: Path, job: dict[str, Any], may_differ: tuple[str, ...] = ()) -> Iterator[Output]:
    """Hold the output for this job alone. It must be empty, or have been started by the same job."""
    path = path.resolve()
    state_path = path.with_name(f"{path.name}.job")
    if path.exists() and not path.is_file():
        raise JobError(f"{path} is not a regular file: name one with -o")
    if _has_content(path) and not state_path.exists():
        raise JobError(f"{path} exists, and has no {state_path.name} to say which job wrote it: {_REMEDY}")
    with state_path.open("a+", errors="replace") as state:
        try:
            fcntl.flock(state, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(f"another run is writing {path}: wait for it, or choose another -o") from None
        state.seek(0)
        is_new = not _has_content(path)
        if is_new:
            _start(state, job)
        else:
            job = _same_job(path, state, job, may_differ)
        output = Output(path, job)
        output.recover(is_new)
        yield output


def finished_with(path: Path, rows: int) -> str | None:
    """The model of the job there, if it has that many rows. Then no service need be asked for its name."""
    with suppress(OSError, ValueError, LookupError, TypeError), (path := path.resolve()).open("rb") as file:
        if sum(line.endswith(b"\n") for line in file) == rows:
            return str(json.loads(path.with_name(f"{path.name}.job").read_bytes())["job"]["model"])
    return None


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _start(state: TextIO, job: dict[str, Any]) -> None:
    opening = '{"format":'
    if not opening.startswith(state.read(len(opening))):
        raise JobError(f"{state.name} is in the way, and is not a job's state: move it, or choose another -o")
    state.truncate(0)
    state.write(json.dumps({"format": FORMAT, "job": job}) + "\n")
    state.flush()
    os.fsync(state.fileno())


def _same_job(path: Path, state: TextIO, job: dict[str, Any], may_differ: tuple[str, ...]) -> dict[str, Any]:
    try:
        stored = json.load(state)
        if stored["format"] != FORMAT:
            raise JobError(f"{state.name} has format {stored['format']}, not {FORMAT}: upgrade gemma-serve")
        changed = [
            name
            for name in job | stored["job"]
            if name not in may_differ and stored["job"].get(name) != job.get(name)
        ]
    except (ValueError, KeyError, TypeError):
        raise JobError(f"{path} exists, and {state.name} is damaged: {_REMEDY}") from None
    if changed:
        hint = "add --retry to redo only its failed and cut-off rows, " if changed == ["max_tokens"] else ""
        names = " and ".join(name if name == "input" else "--" + name.replace("_", "-") for name in changed)
        raise JobError(f"{path} belongs to a job with another {names}: {hint}{_REMEDY}")
    return stored["job"]
