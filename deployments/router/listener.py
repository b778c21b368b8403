"""HTTP served from the router's own process.

Serve's proxy is another process that every chunk of every stream must cross. Serve's direct ingress avoids
that too, but picks its own port, keeps the proxy running, and cannot bind again soon after a restart.
"""

import asyncio
import contextlib
import random
import socket

import uvicorn
from starlette.types import ASGIApp

from deployments.settings import Address

KEEP_ALIVE_S = 90  # longer than clients keep idle connections, so that they are the ones to close them
_UNASSIGNED_PORTS = range(20_000, 32_768)  # above those of Ray's workers, and below the ephemeral ones


def bind(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    sock = socket.create_server((address.host, address.port), family=family, backlog=4096)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # or a client that vanished keeps its socket
    return sock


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
