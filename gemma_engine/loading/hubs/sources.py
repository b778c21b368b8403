"""Tell what a model's name means, and get the model onto this machine."""

import logging
import re
from pathlib import Path

from gemma_engine.errors import DownloadError, ModelError
from gemma_engine.loading.formats.random_model import RANDOM_PREFIX, open_random
from gemma_engine.loading.hubs import hf_hub, kaggle_hub
from gemma_engine.models import FAMILIES, PRESETS

logger = logging.getLogger(__name__)

_NAME = r"\w[\w.-]*"
_HF_ID = re.compile(rf"(?P<repo>{_NAME}/{_NAME})(?<!\.gguf)(?::(?P<quant>[\w.-]+)|/(?P<file>.+\.gguf))?")
_KAGGLE_HANDLE = re.compile(rf"{_NAME}/{_NAME}/(?i:flax|jax|transformers|gguf)/{_NAME}(/\d+)?")


def fetch(model: str) -> str:
    """Give the absolute path of a model, downloading it first if need be. `random:SIZE` stays as it is."""
    if model.startswith(RANDOM_PREFIX):
        return open_random(model).source
    if model.lower() in PRESETS:
        return str(_fetch_preset(model.lower()))
    try:
        path = Path(model).expanduser()
        if model and path.exists():
            return str(path.absolute())
        in_local_folder = bool(path.parts) and Path(path.parts[0]).is_dir()
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"Cannot look for {model!r}: {error}. Check the path and its permissions."
        ) from error

    hf_id = _HF_ID.fullmatch(model.removeprefix(hf_hub.SCHEME))
    if in_local_folder:  # a mistyped path, whose name is not for a hub to see
        hint = f" For the Hugging Face model of that name, write {hf_hub.SCHEME}{model}" if hf_id else ""
        raise ModelError(f"{path.absolute()} does not exist. Check the path.{hint}")
    if hf_id:
        return str(hf_hub.download(hf_id["repo"], hf_id["file"] or hf_id["quant"]))
    if _KAGGLE_HANDLE.fullmatch(model):
        return str(kaggle_hub.download(model))
    raise ModelError(
        f"There is no file or folder {model!r}. Give a path, a size ({', '.join(PRESETS)}), "
        "a Hugging Face id (owner/name) or a Kaggle handle (owner/model/framework/variation)."
    )


def _fetch_preset(short_name: str) -> Path:
    """Its maker's own files where the user's accounts allow, else a conversion that needs none."""
    preset = PRESETS[short_name]
    repo, handle, title = preset.hf_repo, preset.kaggle_handle, FAMILIES[preset.config.family].title
    if path := hf_hub.find_cached(repo) or kaggle_hub.find_cached(handle):
        return path
    failures = []
    for name, available, download in (
        (repo, lambda: not preset.is_gated or hf_hub.has_token(), hf_hub.download),
        (handle, kaggle_hub.has_credentials, kaggle_hub.download),
        (preset.gguf_repo, lambda: True, hf_hub.download),
    ):
        try:
            if available():
                path = download(name)
                break
        except ModelError as error:
            failures.append(error)
    else:
        terms = f"Accept its terms at https://huggingface.co/{repo} and set HF_TOKEN"
        remedy = (
            f"{terms} (or on Kaggle, and set KAGGLE_API_TOKEN)" if preset.is_gated else "Check the network"
        )
        may_heal = any(isinstance(failure, DownloadError) for failure in failures)
        raise (DownloadError if may_heal else ModelError)(
            f"Cannot get {title} {short_name}. {remedy}, or give the path of a copy. "
            "What was tried:\n  " + "\n  ".join(map(str, failures))
        )
    if failures:
        logger.warning("Using %s. %s", name, " ".join(map(str, failures)))
    return path
