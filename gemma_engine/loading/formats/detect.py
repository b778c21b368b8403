"""Tell which format a path holds, and open it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.decision_model import is_decision_model, open_decision_model
from gemma_engine.loading.formats.gguf_adapter import open_gguf_adapter
from gemma_engine.loading.formats.gguf_model import open_gguf
from gemma_engine.loading.formats.gguf_names import gguf_models, list_folder
from gemma_engine.loading.formats.hf_model import open_hf
from gemma_engine.loading.formats.ollama_model import is_manifest, open_ollama
from gemma_engine.loading.formats.peft_adapter import open_peft_adapter
from gemma_engine.loading.formats.peft_config import PEFT_CONFIG, is_peft
from gemma_engine.loading.formats.random_model import RANDOM_PREFIX, open_random
from gemma_engine.loading.formats.sentence_transformers import (
    is_cross_encoder,
    is_embedder,
    open_cross_encoder,
    open_embedder,
)
from gemma_engine.loading.formats.tensors import unreadable
from gemma_engine.models import FAMILIES
from gemma_engine.models.common import UnsupportedError

_ORBAX_MARKERS = ("_METADATA", "manifest.ocdbt")


def open_model(source: str) -> Checkpoint:
    """One that has all its files here, which an adapter has not."""
    if source.startswith(RANDOM_PREFIX):
        return open_random(source)
    with explaining_faults(source):
        return _open_path(Path(source).absolute())


def open_adapter(source: str, base: Checkpoint) -> Checkpoint:
    """The base as the adapter changes it."""
    path = Path(source).absolute()
    if base.loras:
        raise ModelError(
            f"{base.source} has an adapter already. Give its base as --model, and each as --adapter."
        )
    with explaining_faults(source):
        if is_peft(path):
            return open_peft_adapter(path, base)
        if not path.is_dir():
            _check_whole(path)
            return open_gguf_adapter(path, base)
        if len(ggufs := gguf_models([child.name for child in path.iterdir()])) == 1:
            return open_gguf_adapter(path / ggufs[0], base)
    raise ModelError(f"{path} holds no adapter. Give a folder with {PEFT_CONFIG}, or a LoRA's GGUF file.")


@contextmanager
def explaining_faults(source: Path | str) -> Iterator[None]:
    """Turns whatever is wrong with a model's headers into a `ModelError`."""
    try:
        yield
    except UnsupportedError as error:
        *others, last = dict.fromkeys(family.title for family in FAMILIES.values())
        raise ModelError(
            f"{source} uses {error}, which is not supported. Choose a {', '.join(others)} or {last} model."
        ) from None
    except FileNotFoundError as error:
        raise ModelError(
            f"{error.filename} does not exist. Check the path, or download or copy the whole model again."
        ) from error
    except OSError as error:
        raise unreadable(error.filename or source, error) from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        # Any value in a header may be absent or of the wrong kind, and the remedy is always the same.
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).partition(" [")[0]
        raise ModelError(f"{source} is malformed: {cause}. Download or convert the model again.") from error


def _open_path(path: Path) -> Checkpoint:
    if is_manifest(path):
        return open_ollama(path)
    if not path.is_dir():
        _check_whole(path)
        return open_gguf(path)
    names = sorted(child.name for child in path.iterdir())
    ggufs = gguf_models(list_folder(path))
    if "config.json" in names and (not ggufs or any(name.endswith(".safetensors") for name in names)):
        if is_decision_model(path):
            return open_decision_model(path)
        if is_embedder(path):
            return open_embedder(path)
        return open_cross_encoder(path) if is_cross_encoder(path) else open_hf(path)
    if is_orbax(path):
        from gemma_engine.loading.formats.orbax_model import open_orbax  # Orbax imports JAX

        return open_orbax(path)
    models = ggufs + [name for name in names if is_orbax(path / name)]
    if len(models) == 1:
        return _open_path(path / models[0])
    if models:
        raise ModelError(f"{path} holds several models. Give the path of one: {', '.join(models)}")
    raise ModelError(
        f"{path} holds no model. Give a GGUF file, a folder with config.json and safetensors files, "
        "or an Orbax folder."
    )


def _check_whole(file: Path) -> None:
    if file.suffix in (".safetensors", ".json") and file.exists():
        raise ModelError(f"{file} is only part of a model. Give its folder: {file.parent}")


def is_orbax(path: Path) -> bool:
    return any((path / marker).exists() for marker in _ORBAX_MARKERS)
