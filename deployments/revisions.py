"""A name may mean other files tomorrow, or to a node with other credentials. So it is resolved once."""

import logging

from deployments.settings import ModelSettings
from gemma_engine.errors import ModelError
from gemma_engine.loading.hubs.sources import pin

logger = logging.getLogger("ray.serve")


def with_revisions(model: ModelSettings) -> ModelSettings:
    return model.model_copy(
        update={
            "name": model.served_name,
            "model": _pin(model.model),
            "draft_model": model.draft_model and _pin(model.draft_model),
            "mmproj": model.mmproj and _pin(model.mmproj),
            "adapters": {name: _pin(place) for name, place in model.adapters.items()},
        }
    )


def _pin(name: str) -> str:
    try:
        return pin(name)
    except ModelError as error:  # the workers may have a cache, or a network, that the head has not
        logger.warning("Each replica must find %s for itself, so their files may differ. %s", name, error)
        return name
