"""The command from start to stop, on a tiny model."""

import ipaddress
import json
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from loadtest.drills.service import serve_replicas
from tests.e2e.server import Server, is_alive, wait_until, with_impostors

pytestmark = pytest.mark.slow

LOOPBACK_ONLY = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
STRACE = [
    "strace",
    "--follow-forks",
    "--seccomp-bpf",
    "-qq",
    "--trace=connect,sendto,sendmsg,sendmmsg",
    "-s0",
]


def can_trace():
    tools = all(map(shutil.which, ["unshare", "nsenter", "strace", "ip"]))
    return tools and subprocess.run([*LOOPBACK_ONLY, *STRACE, "true"], capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def life(tiny_model, tmp_path_factory):
    """One whole run: start, the printed curl line, SIGTERM. Traced, without a network, where possible.

    It starts in a folder with files that would end it, were any of its processes to import from there.
    """
    trace = tmp_path_factory.mktemp("life") / "trace" if can_trace() else None
    wrapper = [*LOOPBACK_ONLY, *STRACE, f"--output={trace}"] if trace else []
    folder = with_impostors(tmp_path_factory.mktemp("current"))
    with Server("--model", tiny_model("qwen3"), "--name", "it's tiny", wrapper=wrapper, cwd=folder) as server:
        curl = shlex.split(server.output.splitlines()[-1])
        inside = ["nsenter", f"--target={server.process.pid}", "--net"] if trace else []
        answer = shutil.which("curl") and subprocess.check_output([*inside, *curl, "-s", "--noproxy", "*"])
        survivors = server.stop(signal.SIGTERM)
        return SimpleNamespace(
            output=server.output,
            code=server.process.returncode,
            answer=answer,
            survivors=survivors,
            trace=trace,
        )


def test_the_printed_curl_line_works(life):
    if not life.answer:
        pytest.skip("needs curl")
    reply = json.loads(life.answer)
    assert reply["model"] == "it's tiny"
    assert reply["usage"]["completion_tokens"] > 0


def test_sigterm_leaves_no_process_and_no_file(life):
    assert (life.code, life.survivors) == (0, [])
    assert not Path(re.search(r"logs: (.*)\)", life.output)[1]).exists()
    assert "Traceback" not in life.output


def test_nothing_but_loopback_is_addressed(life):
    if not life.trace:
        pytest.skip("needs strace, and the right to make a network namespace")
    calls = life.trace.read_text()
    found = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls)
    addresses = {ipaddress.ip_address(address.removeprefix("::ffff:")) for address in found}
    assert addresses and all(address.is_loopback for address in addresses), addresses
    assert "htons(53)" not in calls  # a resolver on loopback would pass the question on


def test_ctrl_c_during_start_up_leaves_no_process(tiny_model):
    with Server("--model", tiny_model("qwen3"), wait=False) as server:
        wait_until(lambda: server.process.poll() is not None or serve_replicas(server.process, ""), 300)
        assert server.stop(signal.SIGINT) == []
        assert server.output.endswith("Stopped.\n") and "Traceback" not in server.output


def test_sigkill_of_the_command_leaves_no_process(tiny_model):
    with Server("--model", tiny_model("qwen3"), wait=False) as server:
        wait_until(lambda: server.process.poll() is not None or serve_replicas(server.process, ""), 300)
        family = server.process.children(recursive=True)
        server.process.kill()
        assert len(family) > 3
        wait_until(lambda: not any(map(is_alive, family)), 30)
