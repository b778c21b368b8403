"""GET /health and GET /metrics, and the operator's view of the requests."""

import re
from typing import Any

from fastapi import APIRouter, Depends, Request, Response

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
    """A model on demand needs no replica, and nor does one that is waiting for its predecessor's room."""
    routed = _fleet(request).roster.routed
    replicas = {name: len(dispatcher.replicas.ready) for name, dispatcher in routed.items()}
    needed = (name for name, each in routed.items() if not (each.model.on_demand or each.entry.is_new))
    if missing := [name for name in needed if not replicas[name]]:
        raise UnavailableError(f"no replica is ready for: {', '.join(missing)}")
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


def _own_metrics(request: Request, text: str) -> str:
    """Without the samples of other keys, or of models that this key may not use."""
    key = request.state.key
    own = {"key_name": {key.name}}
    if key.models is not None:
        own["model_name"] = {model.dispatcher.name for model in listed_models(request).values()}

    def is_own(line: str) -> bool:
        return all(value in own[label] for label, value in _LABEL.findall(line) if label in own)

    return "".join(filter(is_own, text.splitlines(keepends=True)))


def _fleet(request: Request) -> Fleet:
    return request.app.state.fleet
