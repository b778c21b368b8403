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


class _Speaker(logging.Handler):
    """Writes to standard error, unless it has another outlet."""

    outlet: logging.Handler | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.outlet:
            self.outlet.handle(record)
        else:
            with suppress(OSError):  # the work goes on if nobody hears of its progress
                print(self.format(record), file=sys.stderr, flush=True)


_speaker = _Speaker()
_voice = logging.getLogger(__name__)
_voice.setLevel(logging.INFO)
_voice.addHandler(_speaker)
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


@contextmanager
def showing_engine_progress() -> Iterator[None]:
    logger = logging.getLogger("gemma_engine")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(_speaker)
    try:
        yield
    finally:
        logger.removeHandler(_speaker)
        logger.setLevel(level)


@contextmanager
def speaking_through(handler: logging.Handler) -> Iterator[None]:
    """In place of standard error."""
    before, _speaker.outlet = _speaker.outlet, handler
    try:
        yield
    finally:
        _speaker.outlet = before
        handler.close()


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """The first row is its head."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("   ".join(map(str.ljust, row, widths)).rstrip())


def readable_size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
