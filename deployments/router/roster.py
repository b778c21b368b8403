"""The replicas of one model that the router can reach."""

import asyncio
import logging
from collections.abc import Callable

from deployments.router.link import ReplicaLink
from deployments.router.worker import Worker
from gemma_engine.core.card import ModelCard

logger = logging.getLogger("ray.serve")

RECONNECT_S = 1.0


class Roster:
    def __init__(
        self, hire: Callable[[ReplicaLink, ModelCard], Worker], on_ready: Callable[[], None]
    ) -> None:
        self.card: ModelCard | None = None  # outlives its replica, so that requests can wait for another
        self._hire = hire
        self._on_ready = on_ready
        self._attendants: dict[str, asyncio.Task[None]] = {}  # by replica id
        self._serving: list[Worker] = []
        self._draining: list[Worker] = []

    @property
    def ready(self) -> list[Worker]:
        """Those that take new jobs."""
        return [worker for worker in self._serving if not worker.lost.is_set()]

    @property
    def everyone(self) -> list[Worker]:
        return self._serving + self._draining

    def add(self, replica_id: str, link: ReplicaLink) -> None:
        self._attendants[replica_id] = asyncio.create_task(self._attend(replica_id, link))

    def remove(self, replica_id: str) -> None:
        """Send it nothing more. Its running jobs go on for as long as it lives."""
        self._attendants.pop(replica_id).cancel()

    async def _attend(self, replica_id: str, link: ReplicaLink) -> None:
        """Keep one replica in service for as long as it is listed: an unreachable one may not be dead."""
        while True:
            try:
                card = await link.describe()
            except Exception as error:
                logger.warning("Replica %s does not answer: %r", replica_id, error)
            else:
                if self.card is None or self.card.fingerprint != card.fingerprint:
                    self.card = card
                del card  # equal replicas share one: a tokenizer takes tens of megabytes
                await self._employ(self._hire(link, self.card))
            await asyncio.sleep(RECONNECT_S)

    async def _employ(self, worker: Worker) -> None:
        self._serving.append(worker)
        self._on_ready()
        try:
            await worker.lost.wait()
        finally:
            self._serving.remove(worker)
            self._draining = [other for other in (*self._draining, worker) if other.jobs]
