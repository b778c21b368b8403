"""The models on this machine's disk: what was downloaded, what Ollama has, and what was packed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.detect import explaining_faults
from gemma_engine.loading.formats.gguf_names import choose_model
from gemma_engine.loading.formats.ollama_model import blobs_of
from gemma_engine.loading.hubs import downloads, hf_hub, ollama_store
from gemma_engine.loading.hubs.sources import short_name
from gemma_engine.loading.packing.weight_cache import PackedCopy, packed_copies
from gemma_engine.models import PRESETS

Origin = Literal["Hugging Face", "Kaggle", "Ollama", "a path", "unknown"]


@dataclass(eq=False)
class StoredModel:
    name: str  # as --model takes it, where its source is known
    origin: Origin
    place: Path | None = None
    files: Sequence[Path] = ()
    download: downloads.Download | None = None  # the only files that are ours to remove
    packed: list[PackedCopy] = field(default_factory=list)

    @property
    def file_bytes(self) -> int:
        return _size(self.files)

    @property
    def packed_bytes(self) -> int:
        return _size(file for copy in self.packed for file in copy.files)


def stored_models() -> list[StoredModel]:
    models = [
        *(_downloaded(each, "Hugging Face") for each in downloads.from_hugging_face()),
        *(_downloaded(each, "Kaggle") for each in downloads.from_kaggle()),
        *_of_ollama(),
    ]
    for copy in packed_copies():
        owners = [model for model in models if copy.source and _is_made_from(model, copy.source)]
        if not owners:
            owners = [_only_packed(copy)]
            models += owners
        for model in owners:
            model.packed.append(copy)
    return sorted(models, key=lambda model: model.name.lower())


def find_stored(name: str, models: Sequence[StoredModel]) -> StoredModel:
    """By the name that is listed, or another that can only mean one of them. No hub is asked."""
    found = [model for model in models if model.name == name] or _meant_by(name, models)
    if not found:
        raise ModelError(f"Nothing on this disk is called {name!r}. `gemma-serve list` gives the names.")
    if found[1:]:
        raise ModelError(
            f"{name} could mean any of these. Name one: {', '.join(each.name for each in found)}"
        )
    return found[0]


def remove(model: StoredModel, staying: Sequence[StoredModel]) -> None:
    """A packed tower or drafter stays if one of those models has it too."""
    try:
        for copy in model.packed:
            if not any(copy in other.packed for other in staying):
                copy.remove()
        if model.download:
            model.download.remove()
    except OSError as error:
        raise ModelError(f"Cannot remove {error.filename or model.name}: {error.strerror}.") from error


def _downloaded(download: downloads.Download, origin: Origin) -> StoredModel:
    return StoredModel(download.name, origin, download.place, download.files, download)


def _of_ollama() -> Iterator[StoredModel]:
    for name, manifest in ollama_store.all_manifests().items():
        with suppress(ModelError), explaining_faults(manifest):
            yield StoredModel(ollama_store.SCHEME + name, "Ollama", manifest, blobs_of(manifest))


def _only_packed(copy: PackedCopy) -> StoredModel:
    if copy.source:
        return StoredModel(str(copy.source), "a path", copy.source)
    return StoredModel(f"packed-{copy.id[:8]}", "unknown")


def _is_made_from(model: StoredModel, source: Path) -> bool:
    if model.origin == "Kaggle" and model.place:  # whose checkpoint is in a folder of its own
        return source.is_relative_to(model.place.resolve())
    return any(path and path.resolve() == source for path in (model.place, *model.files))


def _meant_by(name: str, models: Sequence[StoredModel]) -> list[StoredModel]:
    if name.startswith(ollama_store.SCHEME):
        manifest = ollama_store.find_manifest(name.removeprefix(ollama_store.SCHEME))
        return [model for model in models if model.place and model.place.absolute() == manifest]
    path = str(Path(name).expanduser().resolve())
    if at_path := [model for model in models if model.origin == "a path" and model.name == path]:
        return at_path
    if preset := PRESETS.get(short_name(name).lower()):
        repos, quant = [preset.hf_repo, preset.kaggle_handle, preset.gguf_repo], ""
    else:
        repo, _, quant = name.removeprefix(hf_hub.SCHEME).partition(":")
        repos = [repo] if "/" in repo.strip("/") else []  # an owner is no model
    starts = tuple(f"{repo}{end}".lower() for repo in repos for end in "/@")
    found = [model for model in models if f"{model.name}/".lower().startswith(starts)]
    if not quant:
        return found
    files = {model.place.name: model for model in found if model.place}
    return [model for model in found if model.place and model.place.name == choose_model(files, quant)]


def _size(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files if path.exists())
