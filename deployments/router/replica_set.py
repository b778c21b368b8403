"""The replicas of one model that the router can reach."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from deployments.router.link import Description, ReplicaLink, Wanted
from deployments.router.replica_client import ReplicaClient
from gemma_engine.core.card import ModelCard

logger = logging.getLogger(__name__)

RECONNECT_S = 1.0


class ReplicaSet:
    def __init__(
        self,
        make_client: Callable[[str, ReplicaLink, ModelCard], ReplicaClient],
        on_news: Callable[[], None],
        wanted: Wanted,
    ) -> None:
        """`on_news` is called when a replica has become ready, or has taken on other adapters."""
        self.card: ModelCard | None = None  # outlives its replica, so that requests can wait for another
        self._make_client = make_client
        self._on_news = on_news
        self._wanted = wanted
        self._wish_changed = asyncio.Event()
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

    @property
    def has_adapters(self) -> bool:
        return all(replica.wanted is self._wanted and not replica.adapter_fault for replica in self.ready)

    @property
    def adapter_fault(self) -> str | None:
        faults = (replica.adapter_fault for replica in self.ready if replica.wanted is self._wanted)
        return next(filter(None, faults), None)

    def want(self, wanted: Wanted) -> None:
        if wanted._replace(table_number=self._wanted.table_number) != self._wanted:
            self._wanted = wanted
            self._wish_changed.set()
            self._wish_changed.clear()

    def add(self, replica_id: str, link: ReplicaLink) -> None:
        self._connections[replica_id] = asyncio.create_task(self._keep_connected(replica_id, link))

    def remove(self, replica_id: str) -> None:
        """Send it nothing more. Its running jobs go on for as long as it lives."""
        self._connections.pop(replica_id).cancel()

    async def _keep_connected(self, replica_id: str, link: ReplicaLink) -> None:
        """Keep one replica in service for as long as it is listed: an unreachable one may not be dead."""
        while True:
            wanted, (card, fault) = await self._describe(replica_id, link)
            replica = self._make_client(replica_id, link, card)
            replica.wanted, replica.adapter_fault = wanted, fault
            await self._serve_until_lost(replica)
            await asyncio.sleep(RECONNECT_S)

    async def _describe(self, replica_id: str, link: ReplicaLink) -> tuple[Wanted, Description]:
        while True:
            wanted = self._wanted
            try:
                card, fault = await link.describe(wanted)
                break
            except Exception as error:
                logger.warning("Replica %s does not answer: %r", replica_id, error)
            await asyncio.sleep(RECONNECT_S)
        if self.card is None or self.card.fingerprints != card.fingerprints:
            self.card = card
        # Equal replicas share the rest of one card, since a tokenizer takes tens of megabytes.
        return wanted, Description(
            replace(self.card, cache=card.cache, longest_chunk=card.longest_chunk), fault
        )

    async def _serve_until_lost(self, replica: ReplicaClient) -> None:
        self._serving.append(replica)
        self._on_news()
        followers = list(map(asyncio.create_task, (replica.follow_cache(), self._keep_as_wanted(replica))))
        try:
            await replica.lost.wait()
        finally:
            for follower in followers:
                follower.cancel()
            self._serving.remove(replica)
            self._draining = [other for other in (*self._draining, replica) if other.jobs]

    async def _keep_as_wanted(self, replica: ReplicaClient) -> None:
        while True:
            if replica.wanted is self._wanted:
                await self._wish_changed.wait()
            replica.wanted, (replica.card, replica.adapter_fault) = await self._describe(
                replica.id, replica.link
            )
            self._on_news()
