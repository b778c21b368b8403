"""Downloads from Kaggle, into the usual cache of kagglehub, which is slow to import and seldom needed."""

from pathlib import Path

from gemma_engine.errors import DownloadError, ModelError


def has_credentials() -> bool:
    from kagglehub.config import get_kaggle_credentials

    try:
        return get_kaggle_credentials() is not None
    except (ValueError, OSError) as error:
        raise ModelError(f"Cannot read the Kaggle credentials ({error}). Repair or remove them.") from error


def find_cached(handle: str) -> Path | None:
    """The newest complete download. kagglehub would first ask the server which version is current."""
    from kagglehub.cache import Cache
    from kagglehub.handle import parse_model_handle

    cache, model = Cache(), parse_model_handle(handle)
    if model.version:
        versions = [model.version]
    else:
        folder = Path(cache.get_path(model.with_version(1))).parent
        versions = sorted(
            (int(path.name) for path in folder.glob("*") if path.name.isdecimal()), reverse=True
        )
    for version in versions:
        if path := cache.load_from_cache(model.with_version(version)):
            return Path(path).absolute()
    return None


def download(handle: str) -> Path:
    import kagglehub

    if path := find_cached(handle):
        return path
    try:
        return Path(kagglehub.model_download(handle)).absolute()
    except Exception as error:  # kagglehub's errors have no common base
        raise _explain(handle, error) from error


def _explain(handle: str, error: Exception) -> ModelError:
    from kagglehub.exceptions import NotFoundError, UnauthenticatedError

    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403) or isinstance(error, UnauthenticatedError):
        return ModelError(
            f"Kaggle refuses access to {handle}. Accept the model's terms at "
            f"https://www.kaggle.com/models/{handle} and set KAGGLE_API_TOKEN to a token of that account."
        )
    if status == 404 or isinstance(error, NotFoundError):
        return ModelError(f"{handle} is neither a local path nor a model on Kaggle. Check the spelling.")
    reason = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
    return DownloadError(
        f"Cannot download {handle} from Kaggle ({reason}). "
        "Check the network and the free disk space, or give the path of a copy."
    )
