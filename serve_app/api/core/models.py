"""Which of the served models a request is for."""

from typing import NamedTuple

from fastapi import Request

from deployments.router.dispatcher import Dispatcher
from gemma_engine.core.card import ModelCard
from serve_app.api.core.errors import ApiError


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
    return {
        adapter or name: ServedModel(dispatcher, adapter)
        for name, dispatcher in request.app.state.fleet.dispatchers.items()
        for adapter in (None, *dispatcher.adapters)
    }


def find_model(request: Request, name: str | None) -> ServedModel:
    models = served_models(request)
    if name and name in models:
        return models[name]
    if name:
        message = f"there is no model {name[:200]!r} here; choose among: {', '.join(models)}"
        raise ApiError(404, message, "model", "model_not_found")
    base, *others = (model for model in models.values() if not model.adapter)
    if others:
        raise ApiError(400, f"model is needed, to choose among: {', '.join(models)}", "model")
    return base
