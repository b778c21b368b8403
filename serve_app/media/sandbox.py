"""Runs a decoder in a process of its own, so that a file which crashes or hangs it harms nothing else."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import IO, Any

from serve_app.media.decoders import MEMORY_BYTES, Frame

PATIENCE_S = 30  # for one page, or for 30 s of sound


class MediaError(Exception):
    """A file cannot be read. The message follows its name: "is empty"."""

    def __init__(self, message: str, code: str = "invalid_file") -> None:
        super().__init__(message)
        self.code = code


def decode(decoder: str, data: bytes | memoryview, **arguments: Any) -> Iterator[Frame]:
    """What the `decode` of that module of `decoders` yields. The process ends when the iterator does."""
    if not data:
        raise MediaError("is empty")
    command = [sys.executable, "-P", "-m", f"serve_app.media.decoders.{decoder}"]
    command += [str(PATIENCE_S), json.dumps(arguments)]
    with os.fdopen(os.memfd_create("media"), "w+b") as file:
        file.write(data)
        file.seek(0)
        process = subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, env=_environment())
    with process:
        try:
            assert process.stdout
            if not process.stdout.readline():
                raise RuntimeError(f"the {decoder} decoder did not start: reinstall gemma-serve")
            yield from _frames(process.stdout)
        except EOFError:
            if process.wait() == -signal.SIGALRM:
                raise MediaError(f"holds a part that takes over {PATIENCE_S} s to read") from None
            raise MediaError(f"is damaged, or takes over {MEMORY_BYTES >> 20} MiB to read") from None
        finally:
            process.kill()


def _environment() -> dict[str, str]:
    """No keys. NumPy would start a thread for each core, and their stacks would count as memory."""
    return {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        "OPENBLAS_NUM_THREADS": "1",
    }


def _frames(pipe: IO[bytes]) -> Iterator[Frame]:
    while (line := pipe.readline()).endswith(b"\n"):
        match json.loads(line):
            case ["end"]:
                return
            case ["refusal", message, code]:
                raise MediaError(message, code)
            case ["frame", fields, size] if len(data := pipe.read(size)) == size:
                yield Frame(fields, data)
    raise EOFError
