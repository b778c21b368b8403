"""All that the router asks of a replica."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import NamedTuple, Protocol

from deployments.router.parcels import Parcel, ParcelName
from gemma_engine.core.card import ModelCard
from gemma_engine.types import EngineStats, PromptProgress, Request, TokenEvent


class Returned(NamedTuple):
    """The replica has given this request back, because another router has isolated it."""

    request_id: str


Message = list[PromptProgress | TokenEvent | Returned]


class Wanted(NamedTuple):
    """What can change in a replica as it runs."""

    adapters: Mapping[str, str]  # their places, by key
    memory_cap: int | None
    table_number: int  # routers may disagree for a moment, and the one with the latest table is right


class Description(NamedTuple):
    card: ModelCard
    adapter_fault: str | None = None  # why it has kept the adapters that it had


class Increments(NamedTuple):
    """Of the counters in `EngineStats`."""

    preemptions: int = 0
    loaded_tokens: int = 0
    store_faults: int = 0


class ReplicaLink(Protocol):
    """An exception means that the replica could not be reached. A request's own fault is an event."""

    async def describe(self, wanted: Wanted) -> Description:
        """It first becomes as it is wanted, and serves meanwhile."""

    def stream(self, stream_id: str, batch: Sequence[Request]) -> AsyncGenerator[Message, None]:
        """Start a batch, and give its events and those of all later batches for this stream.

        The first message is empty, and says that `submit` may now be called. Later empty ones are
        signs of life. The stream never ends by itself. Closing it aborts its requests, so a router that
        dies leaves no work behind.
        """

    async def submit(self, stream_id: str, batch: Sequence[Request]) -> None: ...

    async def upload(self, stream_id: str, parcels: Mapping[ParcelName, Parcel | None]) -> None:
        """For this stream's requests, which come without their media. None drops a parcel."""

    async def isolate(self, stream_id: str, is_wanted: bool) -> bool:
        """Run only this stream's next request, or stop that. False if another stream has the replica."""

    async def abort(self, request_ids: Sequence[str]) -> None: ...

    async def stats(self) -> EngineStats: ...

    async def take_increments(self) -> Increments:
        """Since any router last took them. So nothing need be remembered of a replica that has gone."""

    async def cached_marks(self) -> set[int]:
        """What its prefix cache holds. The answer waits for the end of a step."""

    async def report_backlog(self, router_id: str, sequences: float) -> None:
        """This replica's share of what waits in one router, which the autoscaler could not otherwise see."""
