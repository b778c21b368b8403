"""A name may mean other files tomorrow, or to a node with other credentials. So it is resolved once."""

from deployments.settings import ModelSettings
from gemma_engine.errors import ModelError
from gemma_engine.loading.hubs.sources import pin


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
    except ModelError as error:
        raise ModelError(
            f"The head cannot tell which files {name} means, so replicas could load different ones. {error} "
            "If only the workers can get it, name a path, a commit (OWNER/NAME@COMMIT), "
            "or a version on Kaggle."
        ) from error
