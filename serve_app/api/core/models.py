"""Which of the served models a request is for."""

import asyncio
from collections.abc import Callable, Container
from typing import NamedTuple

from fastapi import Request

from deployments.router.dispatcher import Dispatcher
from gemma_engine.core.card import ModelCard
from gemma_engine.core.checks import can_do, check_task
from gemma_engine.types import Task
from serve_app.api.core.admission import admission_of
from serve_app.api.core.errors import ApiError
from serve_app.api.core.schema import ReplyBody, WorkBody

LATEST = ":latest"


class ListedModel(NamedTuple):
    """What a request can name: a base, or one of its adapters."""

    name: str
    dispatcher: Dispatcher
    adapter_key: str | None = None

    @property
    def card(self) -> ModelCard | None:
        """None if it has not yet been loaded."""
        return self.dispatcher.card_of(self.adapter_key)


class ServedModel(NamedTuple):
    """As one request found it. The request keeps to that, whatever its name comes to mean."""

    name: str
    dispatcher: Dispatcher
    card: ModelCard


def listed_models(request: Request) -> dict[str, ListedModel]:
    """Those that the request's key may use. To it, there are no others."""
    allowed = request.state.key.models
    return {
        name: ListedModel(name, dispatcher, adapter_key)
        for base, dispatcher in request.app.state.fleet.roster.routed.items()
        for name, adapter_key in ((base, None), *dispatcher.entry.generation.adapter_keys.items())
        if allowed is None or name in allowed
    }


def look_up(request: Request, name: str | None, task: Task | None = None) -> ListedModel:
    """`task` is what the route needs of a model, or None if any will do."""
    models = listed_models(request)
    if not models:
        raise ApiError(404, "no model that this key may use is served here", "model", "model_not_found")
    name = name and _as_served(name, models)
    if name and name not in models:
        where = "here" if request.state.key.models is None else "for this key"
        message = f"there is no model {name[:200]!r} {where}; choose among: {', '.join(models)}"
        raise ApiError(404, message, "model", "model_not_found")
    bases = [model for model in models.values() if not model.adapter_key] or list(models.values())
    made_for_it = _that_may(bases, lambda card: card.task == (task or "text"))
    fitting = made_for_it or _that_may(bases, lambda card: can_do(card, task or "text")) or bases
    if not name and fitting[1:]:
        raise ApiError(400, f"model is needed, to choose among: {', '.join(models)}", "model")
    model = models[name] if name else fitting[0]
    request.state.record.model = model.name
    request.state.record.base_model = model.dispatcher.name
    return model


async def find_model(request: Request, name: str | None, task: Task | None = "text") -> ServedModel:
    """This wakes a model on demand only if it has never been loaded."""
    return await _wait_for(request, name, task, lambda model: model.card)


async def wake_model(request: Request, name: str | None) -> ServedModel:
    """Once it has a replica."""
    return await _wait_for(request, name, None, lambda model: model.card if _is_ready(model) else None)


async def queue_for(request: Request, body: WorkBody, task: Task = "text") -> ServedModel:
    """The body's model, with a place kept in its queue."""

    def join(model: ListedModel) -> ModelCard | None:
        admission_of(request).join_queue(model.dispatcher, model.adapter_key, body.is_flex)
        return model.card

    request.state.opening.is_for_stream = isinstance(body, ReplyBody) and body.stream
    return await _wait_for(request, body.model, task, join)


async def _wait_for(
    request: Request,
    name: str | None,
    task: Task | None,
    card_of: Callable[[ListedModel], ModelCard | None],
) -> ServedModel:
    """The name is looked up again at any news: a model that is loading may be replaced, or refused."""
    try:
        async with asyncio.timeout(request.app.state.fleet.roster.settings.request_timeout_s):
            while not (card := card_of(model := look_up(request, name, task))):
                await _wait_for_news(request, model)
    except TimeoutError:
        raise model.dispatcher.deadline_error() from None
    if task:
        check_task(card, task)
    return ServedModel(model.name, model.dispatcher, card)


async def _wait_for_news(request: Request, model: ListedModel) -> None:
    news = model.dispatcher.next_news()
    with model.dispatcher.demand.of(model.adapter_key):
        if request.method == "POST":
            await request.state.opening.keep_alive_until(news)
        else:
            await asyncio.wait([news])


def _is_ready(model: ListedModel) -> bool:
    return bool(model.dispatcher.replicas.ready)


def _as_served(name: str, served: Container[str]) -> str:
    """To Ollama's clients, a name with no tag and one with the tag `latest` are the same."""
    return next((each for each in (name, name.removesuffix(LATEST), name + LATEST) if each in served), name)


def _that_may(models: list[ListedModel], fits: Callable[[ModelCard], bool]) -> list[ListedModel]:
    """One that has never been loaded may."""
    return [model for model in models if not (card := model.dispatcher.card_of(None)) or fits(card)]
