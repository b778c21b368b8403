"""How the commands speak to the person who runs them."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from serve_app.text_files import read_text

INTERRUPTED = 130  # the exit status after a signal
READER_LEFT = 141  # and the one that SIGPIPE gives other programs


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the work goes on if nobody hears of its progress
            print(self.format(record), file=sys.stderr, flush=True)


_voice = logging.getLogger(__name__)
_voice.setLevel(logging.INFO)
_voice.handlers = [_StandardError()]
_voice.propagate = False


class UsageError(Exception):
    """The command cannot run as given. The message names the cause and the remedy."""


def say(message: str) -> None:
    _voice.info(message)


def complain(message: str) -> None:
    _voice.error(message)


def flush_output() -> None:
    """Drops what is left for a reader that has gone. Python reports any other fault as it exits."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            try:
                stream.flush()
            except BrokenPipeError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def read_user_text(path: Path) -> str:
    try:
        return read_text(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"cannot read {path}: save it as UTF-8 or UTF-16 text") from None


def show_engine_progress() -> None:
    logger = logging.getLogger("gemma_engine")
    logger.setLevel(logging.INFO)
    logger.handlers = _voice.handlers


@contextmanager
def speaking_through(handler: logging.Handler) -> Iterator[None]:
    """In place of standard error."""
    before = list(_voice.handlers)
    _voice.handlers[:] = [handler]  # in place, since the engine's logger shares the list
    try:
        yield
    finally:
        _voice.handlers[:] = before
        handler.close()


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """The first row is its head."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("   ".join(map(str.ljust, row, widths)).rstrip())


def readable_size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
