"""Downloads from Kaggle, into the usual cache of kagglehub, which is slow to import and seldom needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.random_model import outline_of
from gemma_engine.loading.hubs.remote import Remote, unreachable
from gemma_engine.types import ModelConfig


def has_credentials() -> bool:
    from kagglehub.config import get_kaggle_credentials

    try:
        return get_kaggle_credentials() is not None
    except (ValueError, OSError) as error:
        raise ModelError(f"Cannot read the Kaggle credentials ({error}). Repair or remove them.") from error


@dataclass(frozen=True)
class KaggleModel:
    handle: str
    config: ModelConfig | None = None  # if it is known beforehand

    def cached(self) -> Remote | None:
        """The newest complete download. kagglehub would first ask the server which version is current."""
        from kagglehub.cache import Cache
        from kagglehub.handle import parse_model_handle

        cache = Cache()
        model = parse_model_handle(self.handle)
        folder = Path(cache.get_path(model.with_version(1))).parent
        present = (int(path.name) for path in folder.glob("*") if path.name.isdecimal())
        for version in [model.version] if model.version else sorted(present, reverse=True):
            if path := cache.load_from_cache(model.with_version(version)):
                return Remote(str(model.with_version(version)), Path(path).absolute)
        return None

    def locate(self) -> Remote:
        import kagglehub
        from kagglehub.config import get_cache_folder

        if remote := self.cached():
            return remote
        with _explaining(self.handle):
            name, size = _ask(self.handle)

        def get() -> Path:
            with _explaining(self.handle):
                return Path(kagglehub.model_download(name)).absolute()

        return Remote(
            name,
            get,
            size,
            Path(get_cache_folder()),
            lambda: outline_of(self.config) if self.config else None,
        )


def _ask(handle: str) -> tuple[str, int]:
    """The handle with its version, and the size of the current version."""
    from kagglehub import clients
    from kagglehub.exceptions import handle_call
    from kagglehub.handle import parse_model_handle
    from kagglesdk.models.types import model_api_service as api

    model = parse_model_handle(handle)
    about = api.ApiGetModelInstanceRequest()
    download = api.ApiDownloadModelInstanceVersionRequest()
    for request in (about, download):
        request.owner_slug = model.owner
        request.model_slug = model.model
        request.framework = model.framework_enum()
        request.instance_slug = model.variation
    with clients.build_kaggle_client() as client:
        models = client.models.model_api_client
        instance = handle_call(lambda: models.get_model_instance(about), model)
        download.version_number = model.version or instance.version_number
        # Only a download is refused for want of consent. Its body is not read.
        handle_call(lambda: models.download_model_instance_version(download), model).close()
    return str(model.with_version(download.version_number)), instance.total_uncompressed_bytes


@contextmanager
def _explaining(handle: str) -> Iterator[None]:
    try:
        yield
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
    return unreachable(handle, "Kaggle", error, status)
