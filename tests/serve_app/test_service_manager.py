"""The unit file, and what signals mean, where that needs no Ray."""

import configparser
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from deployments.settings import Settings

ROOT = Path(__file__).parents[2]
UNIT = ROOT / "configs" / "gemma-serve.service"

SERVICE = """
import os, sys, time
from serve_app.cli.launch import signals_interrupt
from serve_app.cli.service_manager import Reloads, drain_on_sigterm

def tell(word):
    os.write(int(sys.argv[1]), f"{word}\\n".encode())

try:
    with signals_interrupt():
        Reloads().start(lambda: tell("reloaded"))
        drain_on_sigterm(lambda: tell("draining"))
        tell("ready")
        time.sleep(60)
except KeyboardInterrupt:
    tell("stopped")
"""


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd")
    installed = tmp_path / UNIT.name
    installed.write_text(UNIT.read_text().replace("/opt/gemma-serve", sys.prefix))
    result = subprocess.run(["systemd-analyze", "verify", installed], capture_output=True, text=True)
    assert (result.returncode, UNIT.name in result.stderr) == (0, False), result.stderr


def test_the_unit_waits_for_the_longest_request_and_gives_ray_a_short_folder():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(UNIT)
    service = unit["Service"]
    assert service.getint("TimeoutStopSec") > Settings.model_fields["request_timeout_s"].default
    variables = dict(each.split("=") for each in shlex.split(service["Environment"]))
    assert variables["TMPDIR"] == f"/run/{service['RuntimeDirectory']}" and len(variables["TMPDIR"]) <= 20


@pytest.fixture
def start():
    """Gives the process, the lines that it tells, and the terminal's other end."""
    processes = []

    def start(*wrapper):
        reading, writing = os.pipe()
        terminal, its_end = pty.openpty()
        command = ["setsid", "--ctty", *wrapper, sys.executable, "-c", SERVICE, str(writing)]
        streams = {"stdin": its_end, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes.append(subprocess.Popen(command, cwd=ROOT, pass_fds=[writing], **streams))
        os.close(writing)
        os.close(its_end)
        lines = map(str.strip, os.fdopen(reading))
        assert next(lines) == "ready"
        return processes[-1], lines, terminal

    yield start
    for process in processes:
        with suppress(ProcessLookupError):
            process.kill()
        process.wait()


@pytest.mark.parametrize(("wrapper", "without_terminal"), [((), "stopped"), (("nohup",), "reloaded")])
def test_sighup_reloads_unless_the_terminal_has_gone(start, wrapper, without_terminal):
    process, lines, terminal = start(*wrapper)
    process.send_signal(signal.SIGHUP)
    assert next(lines) == "reloaded"
    os.close(terminal)
    assert next(lines) == without_terminal


def test_only_a_later_sigterm_stops_a_service_that_is_draining(start):
    process, lines, _ = start()
    process.terminate()
    assert next(lines) == "draining"
    process.terminate()
    process.send_signal(signal.SIGHUP)
    assert next(lines) == "reloaded"
    time.sleep(1.1)
    process.terminate()
    assert next(lines) == "stopped"
