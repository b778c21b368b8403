"""Downloads from Hugging Face, into its usual cache: only the files that are needed, and only once."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.detect import explaining_faults, open_model
from gemma_engine.loading.formats.gguf_names import (
    COMPANIONS,
    PREFERRED_QUANTS,
    Role,
    choose_model,
    companions,
    gguf_models,
    split_parts,
)
from gemma_engine.loading.formats.hf_config import is_quantised, read_config
from gemma_engine.loading.formats.hf_weights import SHARD_INDEX, SINGLE_FILE, weight_files
from gemma_engine.loading.formats.peft_config import (
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    read_peft_config,
    refuse_model_with_adapter,
)
from gemma_engine.loading.formats.random_model import outline_of
from gemma_engine.loading.hubs.hf_files import (
    TOKENIZERS,
    has_adapter,
    has_safetensors,
    small_files,
)
from gemma_engine.loading.hubs.hf_resuming import fetch_blob
from gemma_engine.loading.hubs.remote import Remote, unreachable
from gemma_engine.system.paths import cache_dir

logger = logging.getLogger(__name__)

SCHEME = "hf://"

_TIMEOUT_SECONDS = 15
_HEADER_BYTES = 24 << 20  # Gemma 4's vocabulary and merges take 15 MiB


def has_token() -> bool:
    return huggingface_hub.get_token() is not None


def download_file(repo: str, name: str) -> Path:
    with _explaining(repo):
        try:
            return Path(huggingface_hub.hf_hub_download(repo, name))
        except errors.RemoteEntryNotFoundError:
            raise ModelError(f"{repo} has no file {name}. Check the spelling.") from None


@dataclass(frozen=True)
class HfModel:
    repo: str
    revision: str | None = None
    choice: str | None = None  # picks a GGUF model, by its file or its quantisation
    roles: tuple[Role, ...] = COMPANIONS  # of the files to download with that

    def cached(self) -> Remote | None:
        """If the cache has all of what a download would choose. That needs no network."""
        try:
            snapshot = huggingface_hub.snapshot_download(
                self.repo, revision=self.revision, local_files_only=True, ignore_patterns="*"
            )
        except (errors.LocalEntryNotFoundError, errors.HFValidationError):
            return None
        # Without the repository's list of files, only the first preference is surely what it would choose.
        listing = self._listing(Path(snapshot).name)
        chosen = choose_model(listing, self.choice) if listing else None
        return self._in_snapshot(Path(snapshot), chosen or self.choice or PREFERRED_QUANTS[0])

    def locate(self) -> Remote:
        try:
            with _explaining(self.repo):
                return self.cached() or self._ask()
        except ModelError as error:
            if not error.__cause__:  # the hub has answered, and the fault is in the name or the model
                raise
            if self.revision:
                raise
            # With no choice made, any quantisation or revision that the cache has is better than none.
            snapshots = sorted(self._snapshots.glob("*"), key=lambda path: path.stat().st_mtime, reverse=True)
            for snapshot in snapshots:
                if remote := self._in_snapshot(snapshot, self.choice):
                    logger.warning(
                        "Cannot ask Hugging Face about %s; using %s from the cache", self.repo, remote.name
                    )
                    return remote
            raise

    @property
    def _snapshots(self) -> Path:
        return Path(constants.HF_HUB_CACHE, f"models--{self.repo.replace('/', '--')}", "snapshots")

    def _pinned(self, commit: str, file: str = "") -> str:
        return f"{SCHEME}{self.repo}@{commit}/{file}".removesuffix("/")

    def _in_snapshot(self, snapshot: Path, choice: str | None) -> Remote | None:
        names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")}
        folder = Remote(self._pinned(snapshot.name), partial(self._with_small_files, snapshot))
        if not self.choice and has_safetensors(names):
            is_whole = names >= set(weight_files(snapshot)) and not names.isdisjoint(TOKENIZERS)
            return folder if is_whole else None
        if not self.choice and has_adapter(names):
            return folder
        if (file := choose_model(names, choice)) and names >= set(split_parts(file)):
            return Remote(self._pinned(snapshot.name, file), partial(self._with_companions, snapshot, file))
        return None

    def _with_companions(self, snapshot: Path, file: str) -> Path:
        """Another program may have downloaded the model alone. It can be served without them."""
        if self.roles:
            self._complete(snapshot, partial(companions, file=file, roles=self.roles), "tower or drafter")
        return snapshot / file

    def _with_small_files(self, snapshot: Path) -> Path:
        """Another program may have had no use for the chat template, or for an embedder's pooling."""
        self._complete(snapshot, small_files, "settings")
        return snapshot

    def _complete(self, snapshot: Path, choose: Callable[[dict[str, int]], Iterable[str]], what: str) -> None:
        at_commit = replace(self, revision=snapshot.name)
        try:
            with _explaining(self.repo):
                sizes = self._listing(snapshot.name) or at_commit._list()[0]
                for name in choose(sizes):
                    if not (snapshot / name).exists():
                        at_commit._get_large(name, sizes[name], snapshot)
        except ModelError as error:
            logger.warning("Cannot fetch any %s of %s that the cache lacks. %s", what, self.repo, error)

    def _list(self) -> tuple[dict[str, int], huggingface_hub.ModelInfo]:
        """Its files' sizes. They are remembered, so that a later start need not ask."""
        info = huggingface_hub.model_info(
            self.repo, revision=self.revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
        )
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        with suppress(OSError):
            (path := self._listing_file(str(info.sha))).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(sizes))
        return sizes, info

    def _listing(self, commit: str) -> dict[str, int]:
        with suppress(OSError, ValueError):
            return json.loads(self._listing_file(commit).read_text())
        return {}

    def _listing_file(self, commit: str) -> Path:
        return cache_dir() / "listings" / f"{self._snapshots.parent.name}--{commit}.json"

    def _ask(self) -> Remote:
        sizes, info = self._list()
        commit = str(info.sha)
        snapshot = self._snapshots / commit
        file = ""
        if not self.choice and (has_safetensors(sizes) or has_adapter(sizes)):
            files = self._folder_files(sizes)
            is_ambiguous = has_safetensors(sizes) and has_adapter(sizes)  # as a model, not as an --adapter
            outline = (
                partial(refuse_model_with_adapter, self.repo)
                if is_ambiguous
                else partial(_folder_outline, snapshot)
            )
        elif file := choose_model(sizes, self.choice) or "":
            files = [*companions(sizes, file, self.roles), *split_parts(file)]
            outline = partial(self._gguf_outline, {name: sizes[name] for name in split_parts(file)})
            if info.gated:  # which only a file's address tells
                huggingface_hub.get_hf_file_metadata(self._url(file), timeout=_TIMEOUT_SECONDS)
        elif models := gguf_models(sizes):
            raise ModelError(
                f"Name one of the GGUF files of {self.repo}, as {self.repo}/FILE: {', '.join(models)}"
            )
        else:
            lacking = "GGUF files" if self.choice else "safetensors model and no GGUF files"
            raise ModelError(
                f"{self.repo} has no {lacking}. Check the name, or choose a repository that has."
            )

        def get() -> Path:
            logger.info("Downloading %s %s", self.repo, file)
            with _explaining(self.repo):
                paths = {name: self._get_large(name, sizes.get(name, 0), snapshot) for name in files}
            return paths[file] if file else paths[files[0]].parent

        missing = sum(sizes.get(name, 0) for name in files if not (snapshot / name).exists())
        return Remote(self._pinned(commit, file), get, missing, snapshot, outline)

    def _folder_files(self, sizes: dict[str, int]) -> list[str]:
        """An unsupported model is refused here. The weights are last, so no part looks like the whole."""
        is_model = has_safetensors(sizes)
        folder = self._get("config.json" if is_model else PEFT_CONFIG).parent
        with explaining_faults(self.repo):
            (read_config if is_model else read_peft_config)(folder)
        files = [*small_files(sizes), *(name for name in (PEFT_CONFIG, PEFT_WEIGHTS) if name in sizes)]
        if not is_model:
            return files
        if SINGLE_FILE in sizes:
            return [*files, SINGLE_FILE]
        return files + weight_files(self._get(SHARD_INDEX).parent)

    def _gguf_outline(self, sizes: dict[str, int]) -> Checkpoint | None:
        """From files that have their headers, and holes for the rest."""
        headers = build_hf_headers() | {"Range": f"bytes=0-{_HEADER_BYTES - 1}"}
        with tempfile.TemporaryDirectory() as folder, _explaining(self.repo), suppress(ModelError):
            for name, size in sizes.items():
                path = Path(folder, Path(name).name)
                session = huggingface_hub.get_session()
                with (
                    session.stream(
                        "GET",
                        self._url(name),
                        headers=headers,
                        follow_redirects=True,
                        timeout=_TIMEOUT_SECONDS,
                    ) as response,
                    path.open("wb") as file,
                ):
                    file.write(next(response.iter_bytes(_HEADER_BYTES), b""))
                    file.truncate(size)
            return open_model(str(path))
        return None

    def _get(self, name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(self.repo, name, revision=self.revision))

    def _get_large(self, name: str, size: int, snapshot: Path) -> Path:
        if not (snapshot / name).exists():
            url = huggingface_hub.hf_hub_url(self.repo, name, revision=snapshot.name)
            fetch_blob(url, size, self._snapshots.with_name("blobs"))
        return self._get(name)

    def _url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self.repo, name, revision=self.revision)


def _folder_outline(folder: Path) -> Checkpoint | None:
    if not (folder / "config.json").exists():
        return None
    return outline_of(read_config(folder), "Q4_0" if is_quantised(folder) else "BF16")


@contextmanager
def _explaining(repo: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the client lets through the errors of its HTTP and Xet libraries
        raise _explain(repo, error) from error


def _explain(repo: str, error: Exception) -> ModelError:
    # A refused file is reported as a miss in the cache, with the refusal as its cause.
    cause = (
        error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    )
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if isinstance(cause, errors.GatedRepoError) or status == 403:
        return ModelError(
            f"Hugging Face refuses access to {repo} (HTTP {status}). If it is gated, accept its terms at "
            f"https://huggingface.co/{repo} and set HF_TOKEN to a token of that account."
        )
    if status in (401, 404) or isinstance(cause, errors.HFValidationError):
        return ModelError(
            f"{repo} is neither a local path nor a model that Hugging Face shows you. "
            "Check the spelling; for a private model, set HF_TOKEN to a valid token."
        )
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return ModelError(
            f"{repo} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or give the path of a copy."
        )
    return unreachable(repo, "Hugging Face", cause, status)
