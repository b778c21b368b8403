"""A Jacobian lens on disk: safetensors with a matrix `J.<layer>` for each layer. Needs no JAX."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from gemma_engine.errors import ModelError
from gemma_engine.lens.band import band
from gemma_engine.lens.card import LensCard
from gemma_engine.loading import Checkpoint
from gemma_engine.types import ModelConfig

FORMAT = "gemma-serve-lens"
VERSION = 1

_REMEDY = "Make one with `gemma-serve lens fit`, or convert a published one with `gemma-serve lens import`."


@dataclass(frozen=True)
class LensFile:
    """A file whose header has been checked against a model."""

    path: Path
    model: str
    texts: int
    layers: tuple[int, ...]

    def matrices(self) -> Iterator[np.ndarray]:
        """One at a time, in the order of `layers`: those of a large model take gigabytes."""
        with _opened(self.path) as file:
            for layer in self.layers:
                matrix = file.get_tensor(f"J.{layer}")
                if not np.isfinite(matrix).all():
                    raise ModelError(f"{self.path} has values that are not finite. {_REMEDY}")
                yield matrix


def open_lens(name: str | Path, checkpoint: Checkpoint) -> LensFile:
    path = Path(name).expanduser()
    config = checkpoint.config
    with _opened(path) as file:
        facts = file.metadata() or {}
        if facts.get("format") != FORMAT:
            raise ModelError(f"{path} is not a lens file. {_REMEDY}")
        if int(facts["version"]) != VERSION:
            raise ModelError(f"{path} has version {facts['version']} of the format. Upgrade gemma-serve.")
        if facts["model_digest"] != model_digest(checkpoint):
            raise ModelError(
                f"{path} is a lens for {facts['model']}, and {checkpoint.source} is another model. {_REMEDY}"
            )
        shapes = {int(key.removeprefix("J.")): file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        check_shapes(shapes, checkpoint, path)
        return LensFile(
            path, facts["model"], int(facts["texts"]), tuple(sorted(set(shapes) - {len(config.layers) - 1}))
        )


def write_lens(
    path: Path, matrices: Mapping[int, np.ndarray], checkpoint: Checkpoint, model: str, texts: int
) -> None:
    facts = {"format": FORMAT, "version": VERSION, "model": model, "texts": texts}
    facts["model_digest"] = model_digest(checkpoint)
    write_whole(path, {f"J.{layer}": matrix for layer, matrix in matrices.items()}, facts)


def write_whole(path: Path, tensors: Mapping[str, np.ndarray], facts: Mapping[str, object]) -> None:
    """A kill leaves the old file or the new one."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would make it private, whatever the umask
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        save_file(contiguous, draft, {name: str(value) for name, value in facts.items()})
        draft.chmod(mode)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None


def check_shapes(shapes: Mapping[int, Any], checkpoint: Checkpoint, path: Path) -> None:
    config = checkpoint.config
    if not set(shapes) - {len(config.layers) - 1}:
        raise ModelError(f"{path} holds no layer but the last, which needs no lens.")
    for layer, shape in shapes.items():
        if not 0 <= layer < len(config.layers) or tuple(shape) != (config.width, config.width):
            raise ModelError(
                f"{path} is a lens for another model: it has a matrix of {tuple(shape)} for layer {layer}, "
                f"and {checkpoint.source} has {len(config.layers)} layers of width {config.width}."
            )


def model_digest(checkpoint: Checkpoint) -> str:
    """Of the norms' gains: they tell a tuned model from its base, yet no format or precision rounds them."""
    digest = hashlib.sha256(f"{len(checkpoint.config.layers)} {checkpoint.config.width}".encode())
    for role in ("attention_norm", "ffn_norm", "final_norm"):
        for tensor in checkpoint.tensors.get(role, {}).values():
            digest.update((tensor.read_vector() + checkpoint.gain_offset).astype("<f4").tobytes())
    return digest.hexdigest()[:32]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except OSError as error:
        raise ModelError(f"Cannot read the lens {path}: {error.strerror or error}.") from None
    except (SafetensorError, KeyError, ValueError) as error:
        raise ModelError(f"{path} is not a lens file, or is damaged ({error}). {_REMEDY}") from None


def describe_lens(config: ModelConfig, file: LensFile | None) -> LensCard:
    layers = len(config.layers)
    if not file:
        return LensCard(layers, band(config))
    return LensCard(layers, band(config), (*file.layers, layers - 1), file.model, file.texts)
