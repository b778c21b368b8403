"""The GGUF container. `gguf.GGUFReader` takes tens of seconds and 700 MB over Gemma's vocabulary."""

import mmap
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.tensors import Tensor, file_tensor, truncated, wrong_contents

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")


def read_gguf(paths: list[Path]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and the tensors of a model, given all of its files."""
    metadata, tensors = _read_file(paths[0])
    if (count := metadata.get("split.count") or 1) != len(paths):
        raise ModelError(
            f"{paths[0]} is one of {count} parts. "
            f"Keep them in one folder, named as they were made: NAME-00001-of-{count:05}.gguf and so on."
        )
    for path in paths[1:]:
        tensors |= _read_file(path)[1]
    return metadata, tensors


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise wrong_contents(path, "a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header = _Header(data, position=4)
            try:
                if header.number("I") not in (2, 3):
                    raise ModelError(f"{path} is not little-endian GGUF 2 or 3. Convert the model again.")
                tensor_count = header.number("Q")
                key_count = header.number("Q")
                metadata = {header.string(): header.value(header.number("I")) for _ in range(key_count)}
                entries = [header.tensor_entry() for _ in range(tensor_count)]
            except (struct.error, OverflowError) as error:
                raise truncated(path) from error
    start = header.position + -header.position % metadata.get("general.alignment", 32)
    return metadata, {
        name: file_tensor(name, shape, _type_name(path, name, code), path, start + offset)
        for name, shape, code, offset in entries
    }


def _type_name(path: Path, tensor: str, code: int) -> str:
    label = f"number {code}"
    try:
        kind = gguf.GGMLQuantizationType(code)
        label = kind.name
        gguf.quants.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (ValueError, NotImplementedError) as error:
        raise ModelError(
            f"{path}: {tensor} has a type that cannot be read ({label}). Choose another, such as Q8_0."
        ) from error
    return label


class _Header:
    """A cursor. Reading past the end raises `struct.error`."""

    def __init__(self, data: mmap.mmap, position: int) -> None:
        self.data = data
        self.position = position

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self.data):
            raise struct.error
        return self.data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def string(self) -> str:
        (size,) = _LENGTH.unpack_from(self.data, self.position)
        self.position += _LENGTH.size
        return self.take(size).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            kind = self.number("I")
            count = self.number("Q")
            if kind not in _NUMBERS:
                return [self.value(kind) for _ in range(count)]
            dtype = np.dtype("<" + _NUMBERS[kind])
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        if kind not in _NUMBERS:
            raise ValueError(f"a value has the unknown type {kind}")
        number = self.number(_NUMBERS[kind])
        # The shortest decimal that gives this float32 is what was meant: 0.95, not 0.949999988.
        return float(str(np.float32(number))) if _NUMBERS[kind] == "f" else number

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self.string()
        shape = [self.number("Q") for _ in range(self.number("I"))]
        return name, tuple(reversed(shape)), self.number("I"), self.number("Q")
