"""What `gemma-serve ps` shows. None of it is text that a client wrote for a model."""

from typing import Literal, Protocol

from pydantic import BaseModel

from deployments.router.dispatcher import Dispatcher
from deployments.router.replica_client import ReplicaClient
from gemma_engine.types import EngineStats

ModelState = Literal["serving", "asleep", "starting", "retiring", "failed"]
Phase = Literal["uploading", "preparing", "loading", "queued", "reading", "generating"]


class ReplicaStatus(BaseModel):
    id: str
    memory_bytes: int  # resident, with the weights that it may share with others
    cache_bytes: int  # as planned, before it grows to keep earlier prompts
    cache_in_use: float  # the share of its pages that running sequences hold
    cached_tokens: int  # of earlier prompts
    running: int  # sequences
    waiting: int


class ModelStatus(BaseModel):
    name: str
    generation: str
    state: ModelState
    adapters: list[str]
    replicas: list[ReplicaStatus]
    fault: str | None


class RequestStatus(BaseModel):
    id: str  # to cancel it by. `request_id` is the client's to choose, and may be another's too
    request_id: str
    key_name: str
    model: str
    phase: Phase
    prompt_tokens: int
    read_tokens: int
    completion_tokens: int
    age_s: float


class Status(BaseModel):
    models: list[ModelStatus]
    requests: list[RequestStatus]
    is_changing: bool
    refusal: str | None  # of the latest settings


class OpenRequest(Protocol):
    def status(self) -> RequestStatus: ...

    def cancel(self) -> None: ...


def model_status(dispatcher: Dispatcher, answers: list[tuple[ReplicaClient, EngineStats]]) -> ModelStatus:
    return ModelStatus(
        name=dispatcher.name,
        generation=dispatcher.entry.generation.id,
        state=_state(dispatcher),
        adapters=list(dispatcher.model.adapters),
        replicas=[_replica_status(*answer) for answer in answers],
        fault=dispatcher.entry.fault,
    )


def _state(dispatcher: Dispatcher) -> ModelState:
    entry = dispatcher.entry
    if not (entry.is_routed or entry.is_new):
        return "retiring"
    if dispatcher.replicas.ready:
        return "serving" if entry.is_routed else "starting"
    if entry.fault:
        return "failed"
    return "asleep" if entry.is_asleep else "starting"


def _replica_status(replica: ReplicaClient, stats: EngineStats) -> ReplicaStatus:
    cache = replica.card.cache
    return ReplicaStatus(
        id=replica.id,
        memory_bytes=stats.memory_bytes,
        cache_bytes=cache.size_in_bytes if cache else 0,
        cache_in_use=1 - stats.free_pages / stats.pages if stats.pages else 0,
        cached_tokens=replica.cached_tokens,
        running=stats.running,
        waiting=stats.waiting,
    )
