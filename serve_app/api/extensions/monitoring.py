"""GET /health and GET /metrics, and the operator's view of the requests."""

import re
from typing import Any

from fastapi import APIRouter, Depends, Request, Response

from deployments.router.dispatcher import Dispatcher
from deployments.router.errors import UnavailableError
from deployments.router.fleet import Fleet
from deployments.router.status import Status
from serve_app.api.core.errors import ApiError
from serve_app.api.core.models import listed_models

routes = APIRouter()

_LABEL = re.compile(r'(key_name|model_name)="([^"]+)"')  # an empty one is nobody's


async def _require_admin(request: Request) -> None:
    if not request.state.key.admin:
        message = (
            "only an operator may see or cancel requests: use a key that has admin=true on its line, "
            "or, if the service has no keys, ask from its own machine"
        )
        raise ApiError(403, message, code="admin_only")


@routes.get("/health")
async def health(request: Request) -> dict[str, Any]:
    """Anyone may learn whether all is well, but only those who may use a model learn of it."""
    routed = _fleet(request).roster.routed
    usable = _usable_bases(request) if hasattr(request.state, "key") else set()
    if missing := [name for name, dispatcher in routed.items() if _lacks_replica(dispatcher)]:
        names = ", ".join(name for name in missing if name in usable)
        raise UnavailableError(f"no replica is ready for: {names}" if names else "a model has no replica")
    replicas = {name: len(each.replicas.ready) for name, each in routed.items() if name in usable}
    return {"status": "ok", "replicas": replicas}


@routes.get("/metrics")
async def metrics(request: Request) -> Response:
    text = (await _fleet(request).metrics()).decode()
    shown = text if request.state.key.admin else _own_metrics(request, text)
    return Response(shown, media_type="text/plain; version=0.0.4")


@routes.get("/admin/status", dependencies=[Depends(_require_admin)])
async def status(request: Request) -> Status:
    return await _fleet(request).status()


@routes.delete("/admin/requests/{id}", dependencies=[Depends(_require_admin)])
async def cancel(request: Request, id: str) -> dict[str, str]:
    if not await _fleet(request).cancel(id):
        raise ApiError(404, f"no request {id[:200]!r} is under way", code="request_not_found")
    return {"cancelled": id}


def _lacks_replica(dispatcher: Dispatcher) -> bool:
    """A model on demand needs none, and nor does one that is waiting for its predecessor's room."""
    return not (dispatcher.replicas.ready or dispatcher.model.on_demand or dispatcher.entry.is_new)


def _usable_bases(request: Request) -> set[str]:
    return {model.dispatcher.name for model in listed_models(request).values()}


def _own_metrics(request: Request, text: str) -> str:
    """Without the samples of other keys, or of models that this key may not use."""
    key = request.state.key
    own = {"key_name": {key.name}}
    if key.models is not None:
        own["model_name"] = _usable_bases(request)

    def is_own(line: str) -> bool:
        return all(value in own[label] for label, value in _LABEL.findall(line) if label in own)

    return "".join(filter(is_own, text.splitlines(keepends=True)))


def _fleet(request: Request) -> Fleet:
    return request.app.state.fleet
