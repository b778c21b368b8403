"""What a service owes whoever runs it: word of its state, and the usual meanings of signals."""

import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from serve_app.cli.console import say

ECHO_S = 1.0  # a wrapper may pass on a signal that its whole group has just had


def notify(state: str) -> None:
    """Tell systemd, as `sd_notify` does."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(state.encode(), f"\0{path[1:]}" if path.startswith("@") else path)


def drain_on_sigterm(drain: Callable[[], None]) -> None:
    """Inside `signals_interrupt`, whose handler a second signal then gets."""
    interrupt = _interrupt()
    first_at: float | None = None

    def handle(*_: object) -> None:
        nonlocal first_at
        if first_at is None:
            first_at = time.monotonic()
            drain()
            notify("STOPPING=1")
            say("Finishing the requests under way. A second signal stops at once.")
        elif time.monotonic() > first_at + ECHO_S:
            interrupt()

    signal.signal(signal.SIGTERM, handle)


class Reloads:
    """SIGHUP asks for a reload, unless the terminal has gone. Make it inside `signals_interrupt`."""

    def __init__(self) -> None:
        self._wishes: queue.SimpleQueue[None] = queue.SimpleQueue()  # whose `put` is safe in a handler
        interrupt = _interrupt()
        ends_with_terminal = _has_terminal() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # nohup

        def handle(*_: object) -> None:
            if ends_with_terminal and not _has_terminal():
                interrupt()
            self._wishes.put(None)

        signal.signal(signal.SIGHUP, handle)

    def start(self, reload: Callable[[], None]) -> None:
        """One at a time, on a thread. Signals that came before, or come meanwhile, ask for one more."""

        def run() -> None:
            while True:
                self._wishes.get()
                while not self._wishes.empty():
                    self._wishes.get()
                notify("RELOADING=1")
                reload()
                notify("READY=1")

        threading.Thread(target=run, name="reloads", daemon=True).start()


def _interrupt() -> Callable[[], object]:
    handler = signal.getsignal(signal.SIGINT)
    assert callable(handler)
    return lambda: handler(signal.SIGINT, None)


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NOCTTY))
    except OSError:
        return False
    return True
