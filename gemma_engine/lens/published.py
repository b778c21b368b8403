"""Reads a lens that was written by `torch.save`, without PyTorch.

Such a file is a zip of a pickle and the tensors' bytes. A pickle can name any function to be called, so this
reader knows three kinds of name, gives its own stand-ins for them, and refuses every other.
"""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gemma_engine.errors import ModelError
from gemma_engine.loading.hubs import hf_hub
from gemma_engine.models import PRESETS
from gemma_engine.types.floats import bfloat16

_STORAGE_TYPES = {"HalfStorage": "float16", "FloatStorage": "float32", "BFloat16Storage": "bfloat16"}


class PublishedLens(NamedTuple):
    matrices: dict[int, np.ndarray]
    texts: int


def published_source(model: str) -> str | None:
    """Where the lens of a model is published, if that is a preset, named as such or by its repository."""
    return next(
        (
            each.lens
            for name, each in PRESETS.items()
            if model.lower() in (name, each.served_name, each.hf_repo)
        ),
        None,
    )


def fetch_lens(source: str) -> Path:
    """`source` is a path, or OWNER/REPOSITORY/FILE on Hugging Face."""
    if Path(source).exists():
        return Path(source)
    parts = source.removeprefix(hf_hub.SCHEME).split("/", 2)
    if len(parts) < 3 or (Path(parts[0]).is_dir() and not source.startswith(hf_hub.SCHEME)):
        raise ModelError(f"There is no file {source}. Give a path, or OWNER/REPOSITORY/FILE on Hugging Face.")
    return hf_hub.download_file("/".join(parts[:2]), parts[2])


def read_published(path: Path) -> PublishedLens:
    try:
        with zipfile.ZipFile(path) as archive:
            contents = _Unpickler(archive).load()
        matrices = {int(layer): _as_floats(matrix) for layer, matrix in contents["J"].items()}
        return PublishedLens(matrices, int(contents["n_prompts"]))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # a damaged pickle can raise almost anything
        raise ModelError(
            f"{path} is not a published lens ({type(error).__name__}: {error}). "
            "That is a dict with J and n_prompts, written by torch.save."
        ) from None


def _as_floats(matrix: np.ndarray) -> np.ndarray:
    if not np.isfinite(matrix).all():
        raise ValueError("it has values that are not finite")
    return matrix.astype(np.float32) if matrix.dtype == bfloat16() else matrix


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._folder = archive.namelist()[0].partition("/")[0]
        if f"{self._folder}/byteorder" in archive.namelist() and self._read("byteorder") != b"little":
            raise ValueError("it was written on a big-endian machine")
        super().__init__(archive.open(f"{self._folder}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_TYPES:
            return name
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _view(*arguments[:4])
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is never run")

    def persistent_load(self, reference: Any) -> np.ndarray:
        _, kind, key, _, _ = reference
        dtype = bfloat16() if kind == "BFloat16Storage" else np.dtype(_STORAGE_TYPES[kind])
        return np.frombuffer(self._read(f"data/{key}"), dtype)

    def _read(self, name: str) -> bytes:
        return self._archive.read(f"{self._folder}/{name}")


def _view(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """Unlike `as_strided`, this constructor refuses a view that leaves its buffer."""
    if storage.dtype.name not in _STORAGE_TYPES.values() or np.prod(shape, dtype=float) > storage.size:
        raise ValueError("a tensor does not match its storage")
    size = storage.itemsize
    return np.ndarray(
        shape, storage.dtype, storage.view(np.uint8), offset * size, [s * size for s in strides]
    )
