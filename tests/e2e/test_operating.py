"""One real service, as an operator lives with it: reloads, models on demand, its log, and its signals."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import openai
import psutil
import pytest
import yaml

from loadtest.drills.service import serve_replicas
from serve_app.cli import main
from tests.e2e.server import Server, is_alive, wait_until
from tests.tiny_adapters import write_tiny_adapter

pytestmark = pytest.mark.slow

SMALL = {"threads": 1, "max_batch": 2, "max_context": 1024, "introspection": False}


class Service:
    def __init__(self, folder, base, other):
        self.config = folder / "config.yaml"
        self.adapter = write_tiny_adapter("plain", folder / "adapter", base)
        self.base = base
        self.models = {
            "stays": SMALL | {"model": str(base), "adapters": {"tuned": str(self.adapter)}},
            "sleepy": SMALL
            | {"model": str(other), "on_demand": True, "idle_s": 1, "prefix_store": "/dev/null/a"},
        }
        self.write()

    def write(self, **settings):
        args = settings | {"models": [model | {"name": name} for name, model in self.models.items()]}
        self.config.write_text(
            yaml.safe_dump({"applications": [{"import_path": "serve_app.app:build", "args": args}]})
        )

    def log(self):
        return [json.loads(line) for line in self.server.output.split("\n")[:-1]]

    def reload(self, **settings):
        """Gives the log's line on the outcome."""

        def outcomes():
            return [entry["message"] for entry in self.log() if "new settings" in entry["message"]]

        before = len(outcomes())
        self.write(**settings)
        self.server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: outcomes()[before:])
        wait_until(lambda: self.states[-1:] == ["READY=1"])
        return outcomes()[-1]

    @property
    def states(self):
        """That systemd would have been told."""
        with suppress(BlockingIOError):
            while True:
                self._states.append(self.systemd.recv(100, socket.MSG_DONTWAIT).decode())
        return self._states

    def complete(self, model, **fields):
        fields = {"prompt": [2, *[9] * 40], "max_tokens": 8, "temperature": 0, "logprobs": 0} | fields
        return self.server.client.completions.create(model=model, **fields)

    def replicas(self, deployment):
        return serve_replicas(self.server.process, deployment)


@pytest.fixture(scope="module")
def service(tiny_model, tmp_path_factory):
    service = Service(tmp_path_factory.mktemp("operating"), tiny_model("gemma-27b-like"), tiny_model("qwen3"))
    name = f"gemma-serve-test-{os.getpid()}"
    service._states = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as service.systemd:
        service.systemd.bind(f"\0{name}")
        flags = "--config", service.config, "--log-format", "json"
        with Server(*flags, env={"NOTIFY_SOCKET": f"@{name}"}, wait=False) as service.server:
            wait_until(lambda: "Starting Ray" in service.server.output)
            second = [sys.executable, "-m", "serve_app.cli", "serve", "--port", str(service.server.port)]
            service.second = SimpleNamespace(was_early=not service.states)
            service.second.result = subprocess.run(second, capture_output=True, text=True, timeout=60)
            wait_until(lambda: service.states or service.server.process.poll() is not None, 300)
            assert service.states == ["READY=1"], service.server.output
            yield service


def scores(reply):
    return reply.choices[0].logprobs.token_logprobs


def test_a_port_is_taken_from_the_start_and_not_only_once_the_service_is_ready(service):
    assert service.second.was_early
    assert service.second.result.stderr.startswith(f"gemma-serve: port {service.server.port} is in use")


def test_a_model_on_demand_wakes_and_sleeps_with_the_same_answer(service, capsys):
    assert service.replicas("model-sleepy") == []
    replies = []
    for _ in range(2):
        replies.append(scores(service.complete("sleepy")))
        wait_until(lambda: not service.replicas("model-sleepy"))
    assert replies[0] == replies[1]

    def rows():
        assert main(["ps", "--url", service.server.url]) == 0
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    wait_until(lambda: rows()[2][:2] == ["sleepy", "asleep"], 30)
    name, state, _, memory, unit, *_ = rows()[1]
    assert (name, state, int(memory) > 100, unit) == ("stays", "serving", True, "MiB")


def test_an_adapter_that_is_saved_again_is_replaced_and_nothing_else_is_touched(service):
    processes = service.replicas("")
    base, first = service.complete("stays"), service.complete("tuned")
    shutil.rmtree(service.adapter)
    write_tiny_adapter("plain", service.adapter, service.base, seed=1)
    assert service.reload(today="2030-01-02").startswith("Serving")

    second, base_again = service.complete("tuned"), service.complete("stays")
    assert (scores(second) != scores(first), scores(base_again)) == (True, scores(base))
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (second, base_again)] == [0, 32]
    assert service.server.client.models.retrieve("stays").today == "2030-01-02"
    assert set(service.replicas("")) == set(processes)
    assert service.states[-2:] == ["RELOADING=1", "READY=1"]

    service.replicas("model-stays")[0].kill()
    assert scores(service.complete("tuned")) == scores(second)


def test_a_new_supervisor_takes_over_and_a_bad_config_changes_nothing(service):
    processes = service.replicas("model-") + service.replicas("Router")
    service.replicas("Supervisor")[0].kill()
    service.models["added"] = SMALL | {"model": "/no/such/model"}
    assert service.reload().endswith("/no/such/model does not exist. Check the path.")
    service.models["added"]["model"] = str(service.base)
    assert service.reload(request_timeout_s=5).endswith("it takes a restart to change request_timeout_s")
    with pytest.raises(openai.NotFoundError):
        service.complete("added")

    assert service.reload().startswith("Serving stays, sleepy, added")
    assert scores(service.complete("added")) == scores(service.complete("stays"))
    del service.models["added"]
    service.reload()
    wait_until(lambda: not service.replicas("model-added"))
    assert set(service.replicas("model-") + service.replicas("Router")) == set(processes)

    def spare_workers():
        return [
            each
            for each in service.server.process.children(True)
            if is_alive(each) and each.name() == "ray::IDLE"
        ]

    wait_until(spare_workers)
    assert len(spare_workers()) <= 2  # one of Ray's first may be left too


def test_a_sigterm_to_every_process_drains_and_the_log_has_it_all(service):
    server = service.server
    wait_until(lambda: not service.replicas("model-sleepy"))
    stream = service.complete("sleepy", max_tokens=50, stream=True, extra_body={"ignore_eos": True})
    family = [server.process, *server.process.children(recursive=True)]
    for process in (*family, server.process):  # the command gets a second from a wrapper
        with suppress(psutil.NoSuchProcess):
            process.terminate()
        time.sleep(0.01)
    assert sum(len(chunk.choices[0].logprobs.tokens) for chunk in stream if chunk.choices[0].logprobs) == 50
    assert (server.process.wait(60), any(map(is_alive, family))) == (0, False)
    assert service.states[-1] == "STOPPING=1"

    log = service.log()
    *_, last_request = (entry for entry in log if entry["source"] == "router")
    assert (last_request["model"], last_request["status"], last_request["completion_tokens"]) == (
        "sleepy",
        200,
        50,
    )
    of_replicas = (entry for entry in log if entry["source"].startswith("sleepy/"))
    assert any(entry["level"] == "WARNING" and "/dev/null/a" in entry["message"] for entry in of_replicas)
    assert log[-1]["message"] == "Stopped."
