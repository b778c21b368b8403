"""Settings as the supervisor takes them: each model with an id that changes only if its replicas must."""

import hashlib
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from deployments.revisions import with_revisions
from deployments.settings import ModelSettings, Scaling, Settings
from deployments.sizing import share_cores, with_memory
from gemma_engine import __version__
from gemma_engine.errors import ModelError
from gemma_engine.loading import fetch
from gemma_engine.loading.formats.checkpoint import stamps
from gemma_engine.loading.hubs import ollama_store

# For a replica whose threads are a share of one node's cores. More would leave no room for another model.
NOMINAL_CPUS = 0.01

# Not all of a folder, which may also hold a config, a log or adapters.
_MODEL_FILES = ("*.json", "*.safetensors", "*.gguf", "*.model", "*.jinja", "*.ocdbt", "*/*.ocdbt")


class Generation(BaseModel, frozen=True):
    """One model, with one set of files and options. Its adapters and its number of replicas may change."""

    id: str
    model: ModelSettings
    adapter_keys: dict[str, str]  # by name. Replicas know an adapter by its key, which changes with its files
    cpus: float  # these two for Ray to reserve for each replica
    memory: int  # 0 if the head cannot tell

    @property
    def name(self) -> str:
        return self.model.served_name

    @property
    def adapters(self) -> dict[str, str]:
        """Their places, by key."""
        return {key: self.model.adapters[name] for name, key in self.adapter_keys.items()}

    def continued_as(self, later: Self) -> Self:
        """What was worked out for it stays, since its replicas run with that."""
        model = with_live_fields(self.model, later.model)
        return self.model_copy(update={"model": model, "adapter_keys": later.adapter_keys})


class Lineup(BaseModel, frozen=True):
    id: str  # of this attempt, so that one which was refused can be made again
    settings: Settings
    generations: dict[str, Generation]  # by id


def line_up(settings: Settings) -> Lineup:
    generations = map(_generation, settings.models, share_cores(settings.models))
    return Lineup(id=uuid.uuid4().hex, settings=settings, generations={each.id: each for each in generations})


def generation_id(model: ModelSettings) -> str:
    """Its name, and a digest of all that its replicas cannot change as they run."""
    fixed = model.model_dump(mode="json", exclude={"adapters", *Scaling.model_fields})
    places = model.model, model.draft_model, model.mmproj, model.lens, model.decision_head
    files = [_stamps(place) for place in places if place]
    return f"{plain_name(model)}-{digest(fixed, files)[:8]}"


def with_live_fields(model: ModelSettings, later: ModelSettings) -> ModelSettings:
    """Those that `generation_id` leaves out."""
    return model.model_copy(
        update={name: getattr(later, name) for name in ("adapters", *Scaling.model_fields)}
    )


def plain_name(model: ModelSettings) -> str:
    """For the names of Serve's applications and deployments."""
    return re.sub(r"[^\w.-]", "-", model.served_name)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr((__version__, parts)).encode()).hexdigest()[:16]


def _generation(given: ModelSettings, with_threads: ModelSettings) -> Generation:
    """The id is of what was given: a share of the cores depends on the other models, which may change."""
    sized, memory = with_memory(with_threads)
    model = with_revisions(sized)
    places = {field: getattr(model, field) for field in ("name", "model", "draft_model", "mmproj")}
    return Generation(
        id=generation_id(given.model_copy(update=places)),
        model=model,
        adapter_keys={name: digest(place, _stamps(place)) for name, place in model.adapters.items()},
        cpus=given.threads or NOMINAL_CPUS,
        memory=memory,
    )


def _stamps(place: str) -> list[tuple[Path, str]]:
    """Nothing for a place that this machine lacks: a hub's name is pinned, and a worker's path is trusted."""
    with suppress(OSError, ModelError):
        path = Path(fetch(place) if place.startswith(ollama_store.SCHEME) else place).expanduser()
        files = (file for pattern in _MODEL_FILES for file in path.glob(pattern)) if path.is_dir() else [path]
        return sorted(stamps(files).items())
    return []
