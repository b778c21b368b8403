"""Whatever a decoder does, its caller gets an error that names the cause."""

import subprocess

import pytest

from serve_app.media import sandbox
from serve_app.media.sandbox import MediaError, decode

DECODER = """
import ctypes, os, socket, time
from serve_app.media.decoders import Frame, run_confined

def decode(file):
    yield Frame({"pid": os.getpid()})
    try:
        yield Frame({"result": repr(eval(file.read()))})
    except OSError as error:
        yield Frame({"result": error.strerror})

run_confined(decode)
"""


@pytest.fixture(autouse=True)
def processes(monkeypatch):
    """The decoder computes the expression that it is given as its file."""
    started = []
    start = subprocess.Popen

    def start_ours(command, **options):
        started.append(start([command[0], "-c", DECODER, *command[-2:]], **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start_ours)
    monkeypatch.setattr(sandbox, "PATIENCE_S", 1)
    return started


def result_of(expression):
    return list(decode("any", expression.encode()))[-1].fields["result"]


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("os.abort()", "is damaged"),
        ("ctypes.CDLL(None).sleep(99)", "takes over 1 s"),
        ("b'x' * (1 << 30)", "takes over 320 MiB"),
    ],
)
def test_a_crash_a_hang_and_a_bomb(expression, cause):
    with pytest.raises(MediaError, match=cause):
        result_of(expression)


@pytest.mark.parametrize("expression", [f"open({__file__!r})", "socket.socket()"], ids=["file", "socket"])
def test_it_can_open_nothing(expression):
    assert result_of(expression) == "Too many open files"


def test_it_is_told_no_keys(monkeypatch):
    monkeypatch.setenv("GEMMA_SERVE_API_KEY", "secret")
    assert "secret" not in result_of("os.environ")


def test_it_ends_when_its_reader_stops(processes):
    frames = decode("any", b"time.sleep(99)")
    next(frames)
    frames.close()
    assert processes[0].returncode == -9
