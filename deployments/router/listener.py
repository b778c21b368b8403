"""HTTP served from the router's own process.

Serve's proxy is another process that every chunk of every stream must cross. Serve's direct ingress avoids
that too, but picks its own port, keeps the proxy running, and cannot bind again soon after a restart.
"""

import asyncio
import contextlib
import os
import random
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from deployments.settings import Address

KEEP_ALIVE_S = 90  # longer than clients keep idle connections, so that they are the ones to close them
_HELD_PORT = "GEMMA_SERVE_HELD_PORT"
_UNASSIGNED_PORTS = range(20_000, 32_768)  # above those of Ray's workers, and below the ephemeral ones


def bind(address: Address) -> socket.socket:
    is_held = os.environ.get(_HELD_PORT) == str(address.port)
    sock = socket.create_server(
        (address.host, address.port), family=_family(address), backlog=4096, reuse_port=is_held
    )
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # or a client that vanished keeps its socket
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which only some event loops set
    return sock


@contextlib.contextmanager
def holding(address: Address) -> Iterator[None]:
    """Keeps the port for a router that this process starts, perhaps after an hour's download.

    The socket does not listen, so until then connections are refused, and so is any other program's bind.
    """
    bind(address).close()
    with socket.socket(_family(address)) as sock:
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # to pass an earlier run's connections
        sock.bind((address.host, address.port))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # or others would pass this socket too
        os.environ[_HELD_PORT] = str(address.port)
        try:
            yield
        finally:
            del os.environ[_HELD_PORT]


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address.host else socket.AF_INET


def free_port() -> int:
    """It may be bound a minute later, so it is not one that Linux or Ray hands out meanwhile."""
    for port in random.SystemRandom().sample(_UNASSIGNED_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("There is no free port on this machine.")


class Listener:
    def __init__(self, app: ASGIApp, sock: socket.socket, draining_s: int | None = None) -> None:
        """After `draining_s`, `close` no longer waits for a client to take the end of its reply."""
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            access_log=False,
            log_config=None,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=draining_s,
        )
        self._server = uvicorn.Server(config)
        self._task = asyncio.create_task(self._server.serve([sock]))

    async def close(self) -> None:
        """Stop accepting, and wait for the replies that are under way."""
        self._server.should_exit = True
        await self._task
