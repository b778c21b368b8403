"""What the commands that start a service of their own have in common."""

import http.client
import signal
import time
from contextlib import closing, suppress

from deployments.local_cluster import ClusterError
from deployments.settings import Address

BUILDER = "serve_app.app:build"
DEFAULT_MODEL = {"model": "270m", "precision": "q8"}

_HEALTH_TIMEOUT_S = 120


def stop_signals() -> list[signal.Signals]:
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # respect nohup
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def reachable_host(address: Address) -> str:
    return {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(address.host, address.host)


def wait_until_healthy(address: Address) -> None:
    """Serve reports success a moment before the router has heard from its replicas."""
    deadline = time.monotonic() + _HEALTH_TIMEOUT_S
    while time.monotonic() < deadline:
        connection = http.client.HTTPConnection(reachable_host(address), address.port, timeout=10)
        with closing(connection), suppress(OSError):
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.05)
    raise ClusterError(f"the model has loaded, but port {address.port} does not answer GET /health with 200")
