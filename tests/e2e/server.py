"""Starts and stops a real `gemma-serve serve`.

with Server("--model", path, "--precision", "bf16") as server:
    server.client.completions.create(model=server.model, prompt="Hello")
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import openai
import psutil

from deployments.router.listener import free_port

ROOT = Path(__file__).parents[2]


class Server:
    """`wrapper` is a command that runs the server's own. With `wait=False`, entering does not wait for it."""

    def __init__(self, *flags, wrapper=(), env=None, cwd=None, wait=True):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [sys.executable, "-P", "-m", "serve_app.cli", "serve", "--port", str(self.port)]
        self._command += map(str, flags)
        self._wrapper = wrapper
        self._env = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
        self._cwd = cwd
        self._wait = wait

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile()
        self.process = psutil.Popen(
            [*self._wrapper, *self._command],
            env=self._env,
            cwd=self._cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        try:
            if self._wait:
                self.wait_for("\ncurl ")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        self._log.close()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    @cached_property
    def client(self):
        return client_for(self.url)

    @cached_property
    def model(self):
        return self.client.models.list().data[0].id

    def wait_for(self, text):
        wait_until(lambda: self.process.poll() is not None or text in self.output, 300)
        assert text in self.output, self.output

    def stop(self, signal_number=signal.SIGTERM):
        """Signal the command, and return the processes that outlived it, which are then killed."""
        if self.process.poll() is not None:
            return []
        family = [self.process, *self.process.children(recursive=True)]
        try:
            command = next(process for process in family if process.cmdline() == self._command)
            command.send_signal(signal_number)
            self.process.wait(60)
            return [process for process in family if is_alive(process)]
        finally:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def with_impostors(folder):
    """Puts files there that have the names of our code, of what it needs, and of what that looks for."""
    for name in ("gemma_engine", "deployments", "numpy", "ray", "jax", "uvicorn", "tensorflow"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('{name} came from the current folder')")
    return folder


def client_for(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=300)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
