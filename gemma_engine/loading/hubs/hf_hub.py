"""Downloads from Hugging Face, into its usual cache: only the files that are needed, and only once."""

import logging
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from gemma_engine.errors import DownloadError, ModelError
from gemma_engine.loading.formats.detect import explaining_faults, open_checkpoint
from gemma_engine.loading.formats.gguf_file import gguf_models, split_parts
from gemma_engine.loading.formats.hf_config import read_config
from gemma_engine.loading.formats.hf_model import SHARD_INDEX, SINGLE_FILE, weight_files

logger = logging.getLogger(__name__)

SCHEME = "hf://"

_TOKENIZERS = ("tokenizer.json", "tokenizer.model")
_SMALL_FILES = (
    *_TOKENIZERS,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
_PREFERRED_QUANTS = ("Q8_0", "Q4_0", "BF16", "F16", "Q4_K_M")  # those that load exactly come first
_TIMEOUT_SECONDS = 15


def has_token() -> bool:
    return huggingface_hub.get_token() is not None


def download(repo: str, choice: str | None = None) -> Path:
    """`choice` picks a GGUF model, by its file or its quantisation. A cached model needs no network."""
    if path := find_cached(repo, choice):
        return path
    try:
        return _download(repo, choice)
    except ModelError:
        raise
    except Exception as error:  # the client lets through the errors of its HTTP and Xet libraries
        # With no choice made, any quantisation that the cache has is better than none.
        snapshot = _snapshot(repo)
        if not choice and snapshot and (path := _usable(snapshot, _choose_gguf(_files(snapshot), None))):
            logger.warning("Cannot ask Hugging Face about %s; using %s from the cache", repo, path.name)
            return path
        raise _explain(repo, error) from error


def download_file(repo: str, name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repo, name))
    except errors.RemoteEntryNotFoundError:
        raise ModelError(f"{repo} has no file {name}. Check the spelling.") from None
    except Exception as error:
        raise _explain(repo, error) from error


def find_cached(repo: str, choice: str | None = None) -> Path | None:
    """The model, if the cache has all of what a download would choose."""
    if not (snapshot := _snapshot(repo)):
        return None
    names = _files(snapshot)
    if not choice and _has_safetensors(names):
        return _usable(snapshot, ".") if set(_TOKENIZERS) & set(names) else None
    return _usable(snapshot, _choose_gguf(names, choice or _PREFERRED_QUANTS[0]))


def _download(repo: str, choice: str | None) -> Path:
    info = huggingface_hub.model_info(repo, timeout=_TIMEOUT_SECONDS)
    names = [file.rfilename for file in info.siblings or ()]

    def get(name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(repo, name))

    if not choice and _has_safetensors(names):
        logger.info("Downloading %s", repo)
        folder = get("config.json").parent
        with explaining_faults(repo):
            read_config(folder)  # refuses an unsupported model before its weights are fetched
        # The weights come last, so that an interrupted download never looks complete.
        for name in _SMALL_FILES:
            if name in names:
                get(name)
        get(SINGLE_FILE if SINGLE_FILE in names else SHARD_INDEX)
        for name in weight_files(folder):
            get(name)
        return folder
    if model := _choose_gguf(names, choice):
        logger.info("Downloading %s from %s", model, repo)
        first, *_ = (get(name) for name in split_parts(model))
        return first
    if models := gguf_models(names):
        raise ModelError(f"Name one of the GGUF files of {repo}, as {repo}/FILE: {', '.join(models)}")
    lacking = "GGUF files" if choice else "safetensors model and no GGUF files"
    raise ModelError(f"{repo} has no {lacking}. Check the name, or choose a repository that has.")


def _has_safetensors(names: list[str]) -> bool:
    return "config.json" in names and (SINGLE_FILE in names or SHARD_INDEX in names)


def _choose_gguf(names: list[str], choice: str | None) -> str | None:
    models = gguf_models(names)
    if choice and choice.endswith(".gguf"):
        first = split_parts(choice)[0]
        return first if first in models else None
    for quant in [choice] if choice else _PREFERRED_QUANTS:
        pattern = re.compile(rf"(^|[-._/]){re.escape(quant)}[-.]", re.IGNORECASE)
        if matches := [model for model in models if pattern.search(model)]:
            return matches[0] if len(matches) == 1 else None
    return models[0] if len(models) == 1 and not choice else None


def _snapshot(repo: str) -> Path | None:
    """The cache's folder for the repository, however few of its files that holds."""
    try:
        return Path(huggingface_hub.snapshot_download(repo, local_files_only=True, ignore_patterns="*"))
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None


def _files(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]


def _usable(snapshot: Path, name: str | None) -> Path | None:
    try:
        return Path(open_checkpoint(str(snapshot / name)).source) if name else None
    except ModelError:
        return None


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
    reason = f"HTTP {status}" if status else str(cause).partition("\n")[0] or type(cause).__name__
    return DownloadError(
        f"Cannot download {repo} from Hugging Face ({reason}). "
        "Check the network and the free disk space, or give the path of a copy."
    )
