"""How the log lines of routers, replicas and the supervisor reach whoever runs the service."""

import fcntl
import json
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

PIPE_VARIABLE = "GEMMA_SERVE_LOG_PIPE"  # set by `gemma-serve serve`, which reads that pipe
PACKAGES = ("deployments", "gemma_engine", "serve_app")
PIPE_BYTES = 1 << 20  # some 2,000 lines
LAST_LINES_S = 2.0


def as_entry(record: logging.LogRecord, source: str) -> dict[str, Any]:
    """With any `fields` that were given as the record's `extra`."""
    return {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname,
        "source": source,
        "message": logging.Formatter().format(record),
    } | getattr(record, "fields", {})


class PipeHandler(logging.Handler):
    """It never waits. If the reader is stuck, lines are lost, and the next one that is not says how many."""

    def __init__(self, path: str, source: str) -> None:
        super().__init__()
        self._pipe = os.fdopen(os.open(path, os.O_RDWR | os.O_NONBLOCK), "wb", buffering=0)
        self._source = source
        self._num_lost = 0

    def emit(self, record: logging.LogRecord) -> None:
        entry = as_entry(record, self._source) | ({"lost_lines": self._num_lost} if self._num_lost else {})
        line = f"\n{json.dumps(entry)}\n".encode()  # the first break ends any line that was cut short
        is_whole = not self._pipe.closed and self._pipe.write(line) == len(line)
        self._num_lost = 0 if is_whole else self._num_lost + 1

    def close(self) -> None:
        self._pipe.close()
        super().close()


class _ServeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger = logging.getLogger("ray.serve")
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)


def forward_logs(source: str) -> None:
    """Call once in each of Serve's processes. On a cluster, the lines join Serve's own."""
    pipe = os.environ.get(PIPE_VARIABLE)
    handler = PipeHandler(pipe, source) if pipe else _ServeHandler()
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers = [handler]
        logger.propagate = False


@contextmanager
def reading_logs(path: Path, on_entry: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Make the pipe, and read it on a thread. Leave once its writers have ended, to get their last lines."""

    def read() -> None:
        with path.open("rb") as lines:
            for line in filter(bytes.strip, lines):
                with suppress(ValueError):  # it was cut short
                    on_entry(json.loads(line))

    os.mkfifo(path, 0o600)
    reader = threading.Thread(target=read, name="logs", daemon=True)
    reader.start()
    try:
        with path.open("wb") as pipe:  # so that it does not end when no process happens to have it open
            with suppress(OSError, AttributeError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
            yield
    finally:
        reader.join(LAST_LINES_S)
