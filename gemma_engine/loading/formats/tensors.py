"""A stored tensor, of whatever format, read a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from gemma_engine.errors import ModelError
from gemma_engine.kernels.layout import BLOCK_COLUMNS
from gemma_engine.types import Precision
from gemma_engine.types.floats import bfloat16

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}  # with NumPy's names
_COMPARED_ROWS = 1024

RowReader = Callable[[slice], np.ndarray]  # gives the stored bytes of these rows: uint8 [rows, bytes]


@dataclass(frozen=True)
class Blocks:
    """Quantised rows: weight = value * scale."""

    values: np.ndarray  # int8 [rows, in / 32, 32]; from -8 to 7 at q4
    scales: np.ndarray  # float16 [rows, in / 32]
    precision: Precision

    def dequantise(self) -> np.ndarray:
        return (self.values * self.scales.astype(np.float32)[..., None]).reshape(len(self.values), -1)


@dataclass(frozen=True)
class Tensor:
    """A matrix (out, in), a stack of them, or a vector, which counts as one row."""

    name: str  # as its file spells it
    shape: tuple[int, ...]
    type: str  # by GGUF's names: "BF16", "Q4_K", ...
    open: Callable[[], RowReader]  # a format that cannot seek holds the tensor while its reader lives

    def decode(self, stored: np.ndarray) -> np.ndarray | Blocks:
        """Turn stored rows into floats or, where that loses nothing, into quantised blocks."""
        if self.type in FLOAT_TYPES:
            return stored.view(bfloat16() if self.type == "BF16" else FLOAT_TYPES[self.type])
        if self.type not in ("Q8_0", "Q4_0"):
            return gguf.quants.dequantize(stored, gguf.GGMLQuantizationType[self.type])
        blocks = stored.reshape(len(stored), self.shape[-1] // BLOCK_COLUMNS, -1)
        scales = blocks[..., :2].view(np.float16)[..., 0]
        values = blocks[..., 2:]
        if self.type == "Q8_0":
            return Blocks(values.view(np.int8), scales, "q8")
        return Blocks(np.concatenate([values & 15, values >> 4], axis=-1).view(np.int8) - 8, scales, "q4")

    def read(self, rows: slice | None = None) -> np.ndarray:
        """These rows, or all, in float32."""
        found = self.decode(self.open()(rows or slice(0, math.prod(self.shape[:-1]))))
        return (found.dequantise() if isinstance(found, Blocks) else found).astype(np.float32)

    def read_vector(self) -> np.ndarray:
        return self.read()[0]

    def equals(self, other: "Tensor") -> bool:
        """Of two float matrices. It reads from the end, where a fine-tune's new rows are."""
        if self is other or self.shape != other.shape:
            return self is other
        readers = [(each, each.open()) for each in (self, other)]
        for start in reversed(range(0, self.shape[0], _COMPARED_ROWS)):
            rows = slice(start, min(start + _COMPARED_ROWS, self.shape[0]))
            ours, theirs = [
                read(rows) if self.type == other.type else each.decode(read(rows)) for each, read in readers
            ]
            if not np.array_equal(np.asarray(ours), np.asarray(theirs)):
                return False
        return True

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        return computed_tensor(self.name, self.shape, lambda rows: function(self.read(rows)))

    def transposed(self) -> "Tensor":
        """Of a small matrix, which is then held whole."""
        whole = cache(self.read)
        return computed_tensor(self.name, self.shape[::-1], lambda rows: whole().T[rows])

    def flattened(self) -> "Tensor":
        """A stack of matrices as one tall one."""
        return replace(self, shape=(math.prod(self.shape[:-1]), self.shape[-1])) if self.shape[2:] else self

    def as_matrix(self) -> "Tensor":
        """Converters store a matrix of one row as a vector."""
        return self if self.shape[1:] else replace(self, shape=(1, *self.shape))

    def piece(self, index: int, rows: int) -> "Tensor":
        """Of each matrix that it stacks, that piece of so many rows."""
        whole = self.shape[-2]

        def open_piece() -> RowReader:
            read = self.open()

            def read_runs(wanted: slice) -> Iterator[np.ndarray]:
                for matrix in range(wanted.start // rows, -(-wanted.stop // rows)):
                    start = max(wanted.start, matrix * rows)
                    stop = min(wanted.stop, (matrix + 1) * rows)
                    shift = matrix * (whole - rows) + index * rows
                    yield read(slice(start + shift, stop + shift))

            return lambda wanted: np.concatenate(list(read_runs(wanted)))

        return replace(self, shape=(*self.shape[:-2], rows, self.shape[-1]), open=open_piece)

    def narrowed(self, columns: int) -> "Tensor":
        """With each row cut into rows of that length, which must be whole blocks of its type."""
        cuts = self.shape[1] // columns

        def open_narrowed() -> RowReader:
            read = self.open()

            def read_rows(wanted: slice) -> np.ndarray:
                first, skipped = divmod(wanted.start, cuts)
                stored = read(slice(first, -(-wanted.stop // cuts)))
                return stored.reshape(len(stored) * cuts, -1)[skipped:][: wanted.stop - wanted.start]

            return read_rows

        return replace(self, shape=(self.shape[0] * cuts, columns), open=open_narrowed)


def computed_tensor(name: str, shape: tuple[int, ...], compute: Callable[[slice], np.ndarray]) -> Tensor:
    """One whose rows are worked out when they are read."""

    def read(rows: slice) -> np.ndarray:
        return np.ascontiguousarray(compute(rows), np.float32).view(np.uint8)

    return Tensor(name, shape, "F32", lambda: read)


def whole_tensor(name: str, shape: tuple[int, ...], compute: Callable[[], np.ndarray]) -> Tensor:
    """A matrix or vector that is worked out whole when it is opened, and held while its reader lives."""

    def open_whole() -> RowReader:
        whole = compute().reshape(-1, shape[-1])
        return computed_tensor(name, shape, whole.__getitem__).open()

    return Tensor(name, shape, "F32", open_whole)


def file_tensor(name: str, shape: tuple[int, ...], type: str, path: Path, offset: int) -> Tensor:
    """A row-major tensor at this offset. It is read, not mapped, so that its pages never become ours."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    row_bytes = math.prod(shape[-1:]) // block_weights * block_bytes
    require_bytes(path, offset + math.prod(shape[:-1]) * row_bytes)

    def read(rows: slice) -> np.ndarray:
        stored = np.empty((rows.stop - rows.start, row_bytes), np.uint8)
        try:
            with path.open("rb") as file:
                file.seek(offset + rows.start * row_bytes)
                if file.readinto(stored.data) != stored.size:
                    raise truncated(path)
        except OSError as error:
            raise unreadable(path, error) from error
        return stored

    return Tensor(name, shape, type, lambda: read)


def require_bytes(path: Path, size: int) -> None:
    if path.stat().st_size < size:
        raise truncated(path)


def truncated(path: Path) -> ModelError:
    return ModelError(f"{path} is truncated: it is shorter than its contents say. Download or copy it again.")


def unreadable(path: Path | str, error: OSError) -> ModelError:
    return ModelError(
        f"Cannot read {path}: {error.strerror or error}. "
        "Check its permissions, or download or copy the model again."
    )


def wrong_contents(path: Path, expected: str) -> ModelError:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
    return ModelError(
        f"{path} is not {expected}. Give a GGUF file, a Hugging Face folder or an Orbax folder; "
        "if it is meant to be one, download it again."
    )
