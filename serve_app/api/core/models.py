"""Which of the served models a request is for."""

from typing import NamedTuple

from fastapi import Request

from deployments.router.dispatcher import Dispatcher
from gemma_engine.core.card import ModelCard
from gemma_engine.core.checks import check_task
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


def find_model(request: Request, name: str | None, embeds: bool | None = False) -> ServedModel:
    """`embeds` is the kind of model that the route needs, or None if any will do."""
    models = served_models(request)
    if name and name not in models:
        message = f"there is no model {name[:200]!r} here; choose among: {', '.join(models)}"
        raise ApiError(404, message, "model", "model_not_found")
    bases = [model for model in models.values() if not model.adapter]
    fitting = [model for model in bases if _may_be(model, embeds=bool(embeds))] or bases
    if not name and fitting[1:]:
        raise ApiError(400, f"model is needed, to choose among: {', '.join(models)}", "model")
    model = models[name] if name else fitting[0]
    if embeds is not None:
        check_task(model.card, embeds)
    return model


def _may_be(model: ServedModel, embeds: bool) -> bool:
    card = model.dispatcher.replicas.card
    return card is None or embeds == bool(card.embedder)
