"""The models that the hubs' caches hold, and taking one out. Other programs share those caches."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CachedRepoInfo, CachedRevisionInfo, constants, scan_cache_dir

from gemma_engine.loading.formats.gguf_names import companions, gguf_models, split_parts
from gemma_engine.loading.hubs.hf_files import has_adapter, has_safetensors

_WHOLE_FOLDER = ""  # in place of a GGUF file's name


class Download(NamedTuple):
    name: str  # as --model takes it
    place: Path
    files: list[Path]
    remove: Callable[[], None]


def from_hugging_face() -> Iterator[Download]:
    if not Path(constants.HF_HUB_CACHE).is_dir():
        return
    for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos:
        if repo.repo_type == "model":
            yield from _in_repository(repo)


def from_kaggle() -> Iterator[Download]:
    from kagglehub.config import get_cache_folder

    models = Path(get_cache_folder(), "models")
    for marker in models.glob("*/*/*/*/*.complete"):
        if marker.stem.isdecimal() and (folder := marker.with_suffix("")).is_dir():
            files = [path for path in folder.rglob("*") if path.is_file()]
            yield Download(
                folder.relative_to(models).as_posix(), folder, files, partial(_remove_folder, marker)
            )


def _remove_folder(marker: Path) -> None:
    marker.unlink()  # first, so that what an interruption leaves is not taken for a whole model
    shutil.rmtree(marker.with_suffix(""))


def _in_repository(repo: CachedRepoInfo) -> Iterator[Download]:
    """A name has its commit only where that tells two apart."""
    found = [(revision, model) for revision in repo.revisions for model in _models_in(revision)]
    versions = Counter(model for _, model in found)
    for revision, model in found:
        commit = f"@{revision.commit_hash}" if versions[model] > 1 else ""
        yield Download(
            name=f"{repo.repo_id}{commit}/{model}".removesuffix("/"),
            place=revision.snapshot_path / model,
            files=[revision.snapshot_path / name for name in _files_of(model, _names_in(revision))],
            remove=partial(_remove_model, revision.snapshot_path, model),
        )
    if not found and (unfinished := list(repo.repo_path.glob("blobs/*.incomplete"))):
        yield Download(repo.repo_id, repo.repo_path, unfinished, partial(_unlink_all, unfinished))


def _names_in(revision: CachedRevisionInfo) -> set[str]:
    return {file.file_path.relative_to(revision.snapshot_path).as_posix() for file in revision.files}


def _models_in(revision: CachedRevisionInfo) -> list[str]:
    names = _names_in(revision)
    return [*([_WHOLE_FOLDER] if has_safetensors(names) or has_adapter(names) else []), *gguf_models(names)]


def _files_of(model: str, names: set[str]) -> set[str]:
    if model == _WHOLE_FOLDER:
        return {name for name in names if not name.endswith(".gguf")}
    return names.intersection([*split_parts(model), *companions(names, model)])


def _remove_model(snapshot: Path, model: str) -> None:
    """A tower or drafter stays while another model uses it. So the cache is read again for each removal."""
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    ((repo, revision),) = (
        (repo, each) for repo in cache.repos for each in repo.revisions if each.snapshot_path == snapshot
    )
    names = _names_in(revision)
    needed = {name for other in _models_in(revision) if other != model for name in _files_of(other, names)}
    paths = {snapshot / name for name in _files_of(model, names) - needed}
    deletion = cache.delete_files(*(file for file in revision.files if file.file_path in paths))
    is_emptied = len(paths) == sum(len(each.files) for each in repo.revisions)
    if is_emptied and not any(repo.repo_path.glob("blobs/*.incomplete")):
        deletion = replace(deletion, repos=frozenset([repo.repo_path]), blobs=frozenset())
    deletion.execute()


def _unlink_all(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
