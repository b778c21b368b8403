"""Starting and stopping the contenders.

Only one runs at a time. An idle Ray is not free, and would be charged to whoever was being measured;
a frozen one may take the pause for the death of its own processes.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from deployments.router.listener import free_port
from deployments.settings import Address
from loadtest.race import RaceError
from loadtest.race.client import Reply, complete_together
from loadtest.race.llama import Settings, best_settings
from loadtest.race.processes import end_tree
from loadtest.race.rows import SAMPLING, Row
from serve_app.cli.launch import is_healthy

LLAMA = "llama-server"
OPENVINO = "openvino"
OURS = "gemma-serve"
FULL_HEAD = "full-head"
IN_PROCESS = "in-process"
PEERS = (LLAMA, OPENVINO)
CONTENDERS = (*PEERS, OURS, FULL_HEAD, IN_PROCESS)
HOST = "127.0.0.1"
START_SECONDS = 600
OPENVINO_PEER = Path(__file__).with_name("openvino_peer.py")


@dataclass(frozen=True)
class Launch:
    """How to run a contender. Rows with equal launches share one start."""

    contender: str
    command: tuple[str, ...]


@dataclass(frozen=True)
class Running:
    pid: int
    complete: Callable[[list[list[int]], int], list[Reply]]  # prompts and max_tokens
    url: str = ""


@dataclass(frozen=True)
class Programs:
    llama_server: tuple[str, ...]
    gemma_serve: tuple[str, ...]
    models: Path
    threads: int
    openvino_python: str = sys.executable

    def launch(self, contender: str, row: Row, settings: Settings | None = None) -> Launch:
        model = str(self.models / row.model)
        llama_flags = (settings or best_settings(row)).flags(row, self.threads)
        ours = *self.gemma_serve, "serve", "--model", model, "--precision", row.precision
        exported = str(self.models / (row.openvino_model or ""))
        commands = {
            LLAMA: (*self.llama_server, "--model", model, *llama_flags),
            OPENVINO: (self.openvino_python, str(OPENVINO_PEER), exported, str(self.threads)),
            OURS: ours,
            FULL_HEAD: (*ours, "--no-screened-head"),
            IN_PROCESS: (sys.executable, "-m", "loadtest.race.in_process", model, row.precision),
        }
        return Launch(contender, commands[contender])


def can_run(contender: str, row: Row) -> bool:
    if contender == LLAMA:
        return row.precision == "auto"
    return contender != OPENVINO or row.openvino_model is not None


def targets_of(row: Row) -> dict[str, float]:
    """The least that each peer's time divided by ours should be."""
    targets = {LLAMA: row.target, OPENVINO: row.openvino_target}
    return {peer: target for peer, target in targets.items() if target}


@contextmanager
def started(launch: Launch, logs: Path) -> Iterator[Running]:
    log_path = logs / f"{launch.contender}.log"
    port = free_port()
    piped = launch.contender in (IN_PROCESS, OPENVINO)
    with (
        log_path.open("a") as log,
        subprocess.Popen(
            launch.command if piped else [*launch.command, "--port", str(port)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if piped else log,
            stderr=log,
        ) as process,
    ):
        try:
            if piped:
                yield Running(process.pid, partial(_ask_engine, process))
            else:
                _wait_until_healthy(process, port)
                url = f"http://{HOST}:{port}"
                yield Running(process.pid, partial(complete_together, url), url)
        except RaceError as error:
            raise RaceError(f"{launch.contender}: {error}. Its output is in {log_path}") from error
        finally:
            if process.poll() is None:
                end_tree(process.pid)


def _ask_engine(process: "subprocess.Popen[bytes]", prompts: list[list[int]], max_tokens: int) -> list[Reply]:
    assert process.stdin and process.stdout
    try:
        question = {"prompts": prompts, "max_tokens": max_tokens, "sampling": SAMPLING}
        with open(process.stdin.fileno(), "wb", closefd=False) as pipe:  # keeps nothing back if it breaks
            pipe.write(json.dumps(question).encode() + b"\n")
        return [Reply(**reply) for reply in json.loads(process.stdout.readline())]
    except (BrokenPipeError, ValueError) as error:
        raise RaceError("the engine did not answer") from error


def _wait_until_healthy(process: "subprocess.Popen[bytes]", port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not is_healthy(Address(host=HOST, port=port)):
        if process.poll() is not None:
            raise RaceError(f"it exited with status {process.returncode} before it was ready")
        if time.monotonic() > deadline:
            raise RaceError(f"it was not ready after {START_SECONDS} s")
        time.sleep(0.25)
