"""The programs that read a stranger's file, each with one library. Nothing else imports those libraries.

One gets the file as its standard input, and writes frames: a line of JSON each, and then any bytes.
"""

import json
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

MEMORY_BYTES = 320 << 20  # that one may take, its libraries included


class Frame(NamedTuple):
    fields: dict[str, Any]
    data: bytes = b""


class Refusal(Exception):
    """As a `MediaError`."""

    def __init__(self, message: str, code: str = "invalid_file") -> None:
        super().__init__(message, code)


def run_confined(decode: Callable[..., Iterator[Frame]]) -> None:
    """A decoder's main. It must have imported all that it needs."""
    patience_s, arguments = int(sys.argv[1]), json.loads(sys.argv[2])
    _confine()
    _send(["ready"])
    signal.alarm(patience_s)  # which ends the process, even inside a library, and even if its parent is gone
    try:
        for frame in decode(sys.stdin.buffer, **arguments):
            _send(["frame", frame.fields, len(frame.data)], frame.data)
            signal.alarm(patience_s)
    except Refusal as refusal:
        _send(["refusal", *refusal.args])
    else:
        _send(["end"])


def _confine() -> None:
    """With no descriptor left to take, it can open no file and no socket, whatever a document refers to."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # libraries quote what they cannot read
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for limit, most in (
        (resource.RLIMIT_NOFILE, 0),
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_DATA, MEMORY_BYTES),
    ):
        resource.setrlimit(limit, (most, most))


def _send(header: list[Any], data: bytes = b"") -> None:
    sys.stdout.buffer.write(json.dumps(header).encode() + b"\n" + data)
    sys.stdout.buffer.flush()
