"""Which of the served models a request is for."""

from collections.abc import Container
from typing import NamedTuple

from fastapi import Request

from deployments.router.dispatcher import Dispatcher
from gemma_engine.core.card import ModelCard
from gemma_engine.core.checks import check_task
from serve_app.api.core.admission import admission_of
from serve_app.api.core.errors import ApiError
from serve_app.api.core.schema import WorkBody

LATEST = ":latest"


class ServedModel(NamedTuple):
    """What a request can name: a base, or one of its adapters."""

    dispatcher: Dispatcher
    adapter: str | None = None

    @property
    def name(self) -> str:
        return self.adapter or self.dispatcher.name

    @property
    def card(self) -> ModelCard:
        return self.dispatcher.card_of(self.adapter)


def served_models(request: Request) -> dict[str, ServedModel]:
    """Those that the request's key may use. To it, there are no others."""
    allowed = request.state.key.models
    return {
        adapter or name: ServedModel(dispatcher, adapter)
        for name, dispatcher in request.app.state.fleet.dispatchers.items()
        for adapter in (None, *dispatcher.adapters)
        if allowed is None or (adapter or name) in allowed
    }


def find_model(request: Request, name: str | None, embeds: bool | None = False) -> ServedModel:
    """`embeds` is the kind of model that the route needs, or None if any will do."""
    models = served_models(request)
    if not models:
        raise ApiError(404, "no model that this key may use is served here", "model", "model_not_found")
    name = name and _as_served(name, models)
    if name and name not in models:
        where = "here" if request.state.key.models is None else "for this key"
        message = f"there is no model {name[:200]!r} {where}; choose among: {', '.join(models)}"
        raise ApiError(404, message, "model", "model_not_found")
    bases = [model for model in models.values() if not model.adapter] or list(models.values())
    fitting = [model for model in bases if _may_be(model, embeds=bool(embeds))] or bases
    if not name and fitting[1:]:
        raise ApiError(400, f"model is needed, to choose among: {', '.join(models)}", "model")
    model = models[name] if name else fitting[0]
    request.state.record.model = model.name
    request.state.record.base_model = model.dispatcher.name
    if embeds is not None:
        check_task(model.card, embeds)
    return model


def queue_for(request: Request, body: WorkBody, embeds: bool = False) -> ServedModel:
    """The body's model, with a place kept in its queue."""
    model = find_model(request, body.model, embeds)
    admission_of(request).join_queue(model.dispatcher, body.is_flex)
    return model


def _as_served(name: str, served: Container[str]) -> str:
    """To Ollama's clients, a name with no tag and one with the tag `latest` are the same."""
    return next((each for each in (name, name.removesuffix(LATEST), name + LATEST) if each in served), name)


def _may_be(model: ServedModel, embeds: bool) -> bool:
    card = model.dispatcher.replicas.card
    return card is None or embeds == bool(card.embedder)
