"""One file of the store: a header that says what it is, the bytes of its arrays, and a checksum of those.

In version 1 it is `gemma-prefixes/XX/NAME.kv`. `NAME` is a hash of the version, the fingerprint, a sample
page, the cache group, and the chained hash of the scope and tokens. `XX` is its first byte.

     8 bytes  GEMMA-KV
     8        the version, little-endian
    16        NAME
     8        the length of the next part
              a section's pages of one cache group, layer by layer; or a span's soft tokens in float32
    16        the XXH3-128 of that part
"""

import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import xxhash

FORMAT_VERSION = 1

_MAGIC = b"GEMMA-KV"
_HEADER = struct.Struct("<8sQ16sQ")  # the magic, the version, the file's name, and the bytes of its arrays
_CHECKSUM_BYTES = 16


class DamagedError(Exception):
    """The file is torn, altered, of another version, or not the one that its name says."""


def file_size(content_bytes: int) -> int:
    return _HEADER.size + content_bytes + _CHECKSUM_BYTES


def write_arrays(file: BinaryIO, name: bytes, content_bytes: int, arrays: Iterable[np.ndarray]) -> None:
    checksum = xxhash.xxh3_128()
    file.write(_header(name, content_bytes))
    for array in arrays:
        checksum.update(array.data)
        file.write(array.data)
    file.write(checksum.digest())


def read_arrays(file: BinaryIO, name: bytes, count: int, buffer: np.ndarray) -> Iterator[np.ndarray]:
    """Fills the buffer `count` times. None of that can be trusted until the iterator has ended."""
    checksum = xxhash.xxh3_128()
    if file.read(_HEADER.size) != _header(name, count * buffer.nbytes):
        raise DamagedError
    for _ in range(count):
        if file.readinto(buffer.data) != buffer.nbytes:  # type: ignore[attr-defined]
            raise DamagedError
        checksum.update(buffer.data)
        yield buffer
    if file.read(_CHECKSUM_BYTES + 1) != checksum.digest():
        raise DamagedError


def _header(name: bytes, content_bytes: int) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, name, content_bytes)
