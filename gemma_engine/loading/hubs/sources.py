"""Tell what a model's name means, and get the model onto this machine."""

import logging
import re
from pathlib import Path

from gemma_engine.errors import DownloadError, ModelError
from gemma_engine.loading.formats.gguf_names import COMPANIONS, Role
from gemma_engine.loading.formats.random_model import RANDOM_PREFIX, open_random
from gemma_engine.loading.hubs import hf_hub, kaggle_hub, ollama_store
from gemma_engine.loading.hubs.remote import Check, Remote
from gemma_engine.models import FAMILIES, PRESETS
from gemma_engine.types import EngineOptions

logger = logging.getLogger(__name__)

_NAME = r"\w[\w.-]*"
_HF_ID = re.compile(
    rf"(?:{hf_hub.SCHEME})?(?P<repo>{_NAME}/{_NAME})(?<!\.gguf)(?:@(?P<revision>{_NAME}))?"
    r"(?::(?P<quant>[\w.-]+)|/(?P<file>.+\.gguf))?"
)
_KAGGLE_HANDLE = re.compile(rf"{_NAME}/{_NAME}/(?i:flax|jax|transformers|gguf)/{_NAME}(/\d+)?")
_PINNED = re.compile(r".*@[0-9a-f]{40}([:/].*)?|([^/]+/){4}\d+")  # by a commit, or a version on Kaggle


def fetch(model: str, check: Check | None = None) -> str:
    """Give the absolute path of a model, downloading it first if need be. `random:SIZE` stays as it is."""
    return fetch_for(model, EngineOptions(), check)


def fetch_for(model: str, options: EngineOptions, check: Check | None = None) -> str:
    """Likewise, but without a file of towers or a drafter that these options would leave unused."""
    found = _locate(model, _wanted_roles(model, options))
    return str(found.download(check)) if isinstance(found, Remote) else found


def pin(model: str) -> str:
    """For a model on a hub, a name that gives every machine the files that this one would get now."""
    is_on_hub = model.lower() in PRESETS or any(each.fullmatch(model) for each in (_HF_ID, _KAGGLE_HANDLE))
    if not is_on_hub:
        return model
    try:
        found = _locate(model)
    except ModelError:
        if _PINNED.fullmatch(model):  # the workers may have a cache, or a network, that this machine has not
            return model
        raise
    return found.name if isinstance(found, Remote) else model


def short_name(model: str) -> str:
    """A preset is also known by the name that it is served under, unless a file here has that name."""
    found = (
        name
        for name, each in PRESETS.items()
        if each.served_name == model.lower() and not Path(model).exists()
    )
    return next(found, model)


def _wanted_roles(model: str, options: EngineOptions) -> tuple[Role, ...]:
    """One file holds both towers. Before the download, only a model's name can tell that it has no audio."""
    name = model.lower()
    named = [preset for size, preset in PRESETS.items() if size == name or preset.served_name in name]
    hears = options.audio and all(preset.audio_tower for preset in named)
    is_wanted = {
        "tower": (options.images or hears) and not options.mmproj,
        "drafter": options.drafter and options.speculation and not options.draft_model,
    }
    return tuple(role for role in COMPANIONS if is_wanted[role])


def _locate(model: str, roles: tuple[Role, ...] = COMPANIONS) -> Remote | str:
    model = short_name(model)
    if model.startswith(RANDOM_PREFIX):
        return open_random(model).source
    if model.startswith(ollama_store.SCHEME):
        return str(ollama_store.find_manifest(model.removeprefix(ollama_store.SCHEME)))
    if model.lower() in PRESETS:
        return _locate_preset(model.lower(), roles)
    try:
        path = Path(model).expanduser()
        if model and path.exists():
            return str(path.absolute())
        in_local_folder = bool(path.parts) and Path(path.parts[0]).is_dir()
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"Cannot look for {model!r}: {error}. Check the path and its permissions."
        ) from error

    hf_id = _HF_ID.fullmatch(model)
    if in_local_folder:  # a mistyped path, whose name is not for a hub to see
        hint = f" For the Hugging Face model of that name, write {hf_hub.SCHEME}{model}" if hf_id else ""
        raise ModelError(f"{path.absolute()} does not exist. Check the path.{hint}")
    if hf_id:
        choice = hf_id["file"] or hf_id["quant"]
        return hf_hub.HfModel(hf_id["repo"], hf_id["revision"], choice, roles).locate()
    if _KAGGLE_HANDLE.fullmatch(model):
        return kaggle_hub.KaggleModel(model).locate()
    raise ModelError(
        f"There is no file or folder {model!r}. Give a path, a size ({', '.join(PRESETS)}), "
        "a Hugging Face id (owner/name), a Kaggle handle (owner/model/framework/variation) or ollama:NAME."
    )


def _locate_preset(name: str, roles: tuple[Role, ...]) -> Remote:
    """Its maker's own files where the user's accounts allow, else a conversion that needs none."""
    preset = PRESETS[name]
    repo = preset.hf_repo
    title = FAMILIES[preset.config.family].title
    original = hf_hub.HfModel(repo)
    on_kaggle = kaggle_hub.KaggleModel(preset.kaggle_handle, preset.config)
    if remote := original.cached() or on_kaggle.cached():
        return remote
    failures = []
    for available, locate in (
        (lambda: not preset.is_gated or hf_hub.has_token(), original.locate),
        (kaggle_hub.has_credentials, on_kaggle.locate),
        (lambda: True, hf_hub.HfModel(preset.gguf_repo, roles=roles).locate),
    ):
        try:
            if available():
                remote = locate()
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
            f"Cannot get {title} {name}. {remedy}, or give the path of a copy. "
            "What was tried:\n  " + "\n  ".join(map(str, failures))
        )
    if failures:
        logger.warning("Using %s. %s", remote.name, " ".join(map(str, failures)))
    return remote
