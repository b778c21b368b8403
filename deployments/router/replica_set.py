"""The replicas of one model that the router can reach."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from deployments.router.link import ReplicaLink
from deployments.router.replica_client import ReplicaClient
from gemma_engine.core.card import ModelCard

logger = logging.getLogger("ray.serve")

RECONNECT_S = 1.0


class ReplicaSet:
    def __init__(
        self,
        make_client: Callable[[str, ReplicaLink, ModelCard], ReplicaClient],
        on_ready: Callable[[], None],
    ) -> None:
        self.card: ModelCard | None = None  # outlives its replica, so that requests can wait for another
        self._make_client = make_client
        self._on_ready = on_ready
        self._connections: dict[str, asyncio.Task[None]] = {}  # by replica id
        self._serving: list[ReplicaClient] = []
        self._draining: list[ReplicaClient] = []

    @property
    def ready(self) -> list[ReplicaClient]:
        """Those that take new jobs."""
        return [replica for replica in self._serving if not replica.lost.is_set()]

    @property
    def room(self) -> int:
        return sum(replica.room for replica in self.ready)

    @property
    def everyone(self) -> list[ReplicaClient]:
        return self._serving + self._draining

    def add(self, replica_id: str, link: ReplicaLink) -> None:
        self._connections[replica_id] = asyncio.create_task(self._keep_connected(replica_id, link))

    def remove(self, replica_id: str) -> None:
        """Send it nothing more. Its running jobs go on for as long as it lives."""
        self._connections.pop(replica_id).cancel()

    async def _keep_connected(self, replica_id: str, link: ReplicaLink) -> None:
        """Keep one replica in service for as long as it is listed: an unreachable one may not be dead."""
        while True:
            try:
                card = await link.describe()
            except Exception as error:
                logger.warning("Replica %s does not answer: %r", replica_id, error)
            else:
                if self.card is None or self.card.fingerprints != card.fingerprints:
                    self.card = card
                # Equal replicas share the rest of one card, since a tokenizer takes tens of megabytes.
                card = replace(self.card, cache=card.cache, longest_chunk=card.longest_chunk)
                await self._serve_until_lost(self._make_client(replica_id, link, card))
            await asyncio.sleep(RECONNECT_S)

    async def _serve_until_lost(self, replica: ReplicaClient) -> None:
        self._serving.append(replica)
        self._on_ready()
        following = asyncio.create_task(replica.follow_cache())
        try:
            await replica.lost.wait()
        finally:
            following.cancel()
            self._serving.remove(replica)
            self._draining = [other for other in (*self._draining, replica) if other.jobs]
