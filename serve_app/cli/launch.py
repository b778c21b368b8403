"""What the commands that start a service of their own have in common."""

import asyncio
import http.client
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from deployments.ray_adapter.local_cluster import ClusterError
from deployments.settings import Address

BUILDER = "serve_app.app:build"
DEFAULT_MODEL = {"model": "270m", "precision": "q8"}
NUDGE_S = 0.05


@contextmanager
def signals_interrupt() -> Iterator[None]:
    """Inside, SIGTERM and SIGHUP are Ctrl-C too, and only the first of them counts."""

    def interrupt(*_: object) -> None:
        for number in before:
            signal.signal(number, signal.SIG_IGN)  # a second signal must not interrupt the cleaning up
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise KeyboardInterrupt from None
        loop.call_soon_threadsafe(signal.default_int_handler, signal.SIGINT, None)  # between tasks' steps

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    for number, handler in before.items():
        if (number, handler) != (signal.SIGHUP, signal.SIG_IGN):  # respect nohup
            signal.signal(number, interrupt)
    try:
        with _signals_wake_this_thread():
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _signals_wake_this_thread() -> Iterator[None]:
    """Python runs its handlers only on the main thread, and only once that has stopped waiting.

    Linux gives a signal to any thread, and to another than the main one if that has one pending already. A
    main thread that waits for a pipe would then never hear of either. Nor does it hear of a signal that comes
    just before its wait begins. So each is followed by harmless ones, to this thread alone, until it answers.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    main = threading.get_ident()
    has_answered = has_ended = False  # not events, since a handler must take no lock

    def answer(*_: object) -> None:
        nonlocal has_answered
        has_answered = True

    def pass_on() -> None:
        nonlocal has_answered
        with os.fdopen(reading, "rb", buffering=0) as pipe:
            while numbers := pipe.read(4096):
                has_answered = set(numbers) == {signal.SIGURG}
                while not (has_answered or has_ended):
                    signal.pthread_kill(main, signal.SIGURG)
                    time.sleep(NUDGE_S)

    handler = signal.signal(signal.SIGURG, answer)
    wakeup = signal.set_wakeup_fd(writing)
    threading.Thread(target=pass_on, name="signals", daemon=True).start()
    try:
        yield
    finally:
        has_ended = True
        signal.set_wakeup_fd(wakeup)
        os.close(writing)
        signal.signal(signal.SIGURG, handler)


def base_url(address: Address) -> str:
    host = _reachable_host(address)
    return f"http://{f'[{host}]' if ':' in host else host}:{address.port}"


def _reachable_host(address: Address) -> str:
    return {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(address.host, address.host)


def is_healthy(address: Address) -> bool:
    connection = http.client.HTTPConnection(_reachable_host(address), address.port, timeout=10)
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def wait_until_healthy(address: Address, timeout_s: float = 120) -> None:
    """Serve reports success a moment before the router has heard from its replicas."""
    deadline = time.monotonic() + timeout_s
    while not is_healthy(address):
        if time.monotonic() > deadline:
            raise ClusterError(
                f"after {timeout_s:g} s, port {address.port} does not answer GET /health with 200"
            )
        time.sleep(0.05)
