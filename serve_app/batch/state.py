"""OUTPUT.job, which says which job an output belongs to, and is its lock.

Each change adds a line, and the last whole line counts. So a kill leaves the old state or the new one.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TextIO

from serve_app.batch.errors import JobError

FORMAT = 2  # covers this file, the digests in it, the rows' ids and the seeds
START_AGAIN = "choose another -o, or delete it to start again"

_OPENING = '{"format":'


@dataclass(frozen=True)
class State:
    job: dict[str, Any]  # what makes two runs the same job
    today: str  # the date that chat templates are told, however many days the job takes
    begun_in: int = FORMAT  # a job keeps the defaults of the format that it was begun in
    tables: tuple[str, ...] = ()  # a digest of each table that it has written


def state_path(output: Path) -> Path:
    output = output.resolve()
    return output.with_name(f"{output.name}.job")


def read_state(output: Path) -> State | None:
    """None if no job has been begun there."""
    if output.exists() and not output.is_file():
        raise JobError(f"{output} is not a regular file: name one with -o")
    if not (output.exists() and output.stat().st_size):
        return None
    path = state_path(output)
    if not path.exists():
        raise JobError(f"{output} exists, and has no {path.name} to say which job wrote it: {START_AGAIN}")
    for line in reversed(path.read_bytes().splitlines()):
        try:
            return _parse(json.loads(line), path)
        except (ValueError, KeyError, TypeError):
            continue  # it was cut short
    raise JobError(f"{output} exists, and {path.name} is damaged: {START_AGAIN}")


def clear(file: TextIO) -> None:
    file.seek(0)
    if not _OPENING.startswith(file.read(len(_OPENING))):
        raise JobError(f"{file.name} is in the way, and is not a job's state: move it, or choose another -o")
    file.truncate(0)


def append(file: TextIO, state: State) -> None:
    line = json.dumps({"format": FORMAT} | asdict(state))
    # The newline comes first, since the line before may have been cut short.
    file.write(f"\n{line}" if os.fstat(file.fileno()).st_size else line)
    file.flush()
    os.fsync(file.fileno())


def _parse(stored: dict[str, Any], path: Path) -> State:
    if stored["format"] == 1:
        return State(stored["job"], today="2024-07-26", begun_in=1)
    if stored["format"] == FORMAT:
        return State(stored["job"], stored["today"], stored["begun_in"], tuple(stored["tables"]))
    raise JobError(f"{path} has format {stored['format']}, not {FORMAT}: upgrade gemma-serve")
