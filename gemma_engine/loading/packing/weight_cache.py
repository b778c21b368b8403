"""Packed weights on disk, mapped read-only, so that a restart packs nothing and replicas share their pages.

An entry is one file: the packed bytes, their checksum, and a hash of the state of their source. It appears
by a rename and is never written again, so replacing or evicting it does not disturb those who have it mapped.

A mapped page stays on the NUMA node that first read it, so each node has an entry of its own.
A label beside them names their source, for `gemma-serve list`.
"""

import contextlib
import logging
import math
import mmap
import os
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from gemma_engine.errors import ModelError
from gemma_engine.loading.packing.file_pages import ask_for_huge_pages, checksum, copy_mapped, map_new
from gemma_engine.loading.packing.layout import LAYOUT_VERSION, PackedLayout
from gemma_engine.system.paths import cache_dir
from gemma_engine.system.topology import numa_nodes

logger = logging.getLogger(__name__)

_LIMIT_VARIABLE = "GEMMA_SERVE_WEIGHT_CACHE_GIB"
_DEFAULT_LIMIT_GIB = 64  # for each NUMA node: it holds 27b at bf16
_HASH_BYTES = 16
_FORMAT_VERSION = 2  # of the checksum and the stamp

Entry = tuple[np.ndarray, bytes]  # the packed bytes and their checksum
Fill = Callable[[np.ndarray], None]


class _DamagedError(Exception):
    """The entry that was copied."""


class PackedCopy(NamedTuple):
    """An entry, with the copies of it that NUMA nodes have."""

    source: Path | None  # None if a release that kept no label packed it
    precision: str
    files: list[Path]

    @property
    def id(self) -> str:
        return self.files[0].name.partition(".")[0]

    def remove(self) -> None:
        for path in (*self.files, self.files[0].with_name(f"{self.id}.label")):
            path.unlink(missing_ok=True)


def packed_copies() -> Iterator[PackedCopy]:
    for id, files in groupby(sorted(_folder().glob("*.packed")), lambda path: path.name.partition(".")[0]):
        label = b""
        with contextlib.suppress(OSError):
            label = (_folder() / f"{id}.label").read_bytes()
        precision, _, source = os.fsdecode(label).partition(" ")
        yield PackedCopy(Path(source) if source else None, precision, list(files))


def load_cached(source: str, numa_node: int, state: str, layout: PackedLayout, fill: Fill) -> Entry | None:
    """Map the entry for `source`; `fill` writes it first if it is absent, damaged or of another `state`.

    Gives None if the cache cannot hold it.
    """
    limit = _limit_bytes()
    if not limit:
        return None
    source = os.path.realpath(source)
    name = xxhash.xxh3_128_hexdigest(os.fsencode(f"{LAYOUT_VERSION} {source} {layout.key}"))
    entry = _read_or_write(_folder() / f"{name}.{numa_node}.packed", state, layout, fill, limit)
    if entry and not (label := _folder() / f"{name}.label").exists():
        with contextlib.suppress(OSError):
            label.write_bytes(os.fsencode(f"{layout.precision} {source}"))
    return entry


def _folder() -> Path:
    return cache_dir() / "weights"


def _read_or_write(path: Path, state: str, layout: PackedLayout, fill: Fill, limit: int) -> Entry | None:
    folder = path.parent
    stamp = xxhash.xxh3_128_digest(os.fsencode(f"{_FORMAT_VERSION} {state}"))
    if entry := _read(path, stamp, layout):
        return entry
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _lock_of(path):
            if entry := _read(path, stamp, layout):
                return entry
            if path.exists():
                logger.warning("The cached weights in %s are stale or damaged; packing them again", path)
                path.unlink()
            return _copy_or_pack(path, stamp, layout, fill, limit)
    except OSError as error:
        logger.warning(
            "Cannot cache the packed weights in %s: %s. Loading them into memory, where replicas cannot "
            "share them; GEMMA_SERVE_CACHE chooses another folder.",
            folder,
            error,
        )
        return None


def _lock_of(path: Path) -> BaseFileLock:
    return FileLock(path.with_suffix(".lock"))


def _copies(path: Path) -> set[Path]:
    """The entries that other nodes have of the same weights."""
    name, _, _ = path.name.partition(".")
    return set(path.parent.glob(f"{name}.*.packed"))


def _copy_or_pack(path: Path, stamp: bytes, layout: PackedLayout, fill: Fill, limit: int) -> Entry:
    """Of nodes that start together, one packs. The others wait for it, and then all copy at once."""
    with _lock_of(path.with_suffix("")):
        whole = (_map_if_whole(other, stamp, layout) for other in _copies(path))
        original = next((each for each in whole if each is not None), None)
        if original is None:
            return _write(path, stamp, layout, fill, limit)

    def copy(buffer: np.ndarray) -> None:
        copy_mapped(original[: layout.size], buffer)

    try:
        return _write(path, stamp, layout, copy, limit, expected=_stored_checksum(original))
    except _DamagedError:
        return _write(path, stamp, layout, fill, limit)


def _limit_bytes() -> int:
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GIB * numa_nodes()
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 2**30)
    raise ModelError(f"{_LIMIT_VARIABLE} is {text!r}. Set it to a number of GiB, or to 0 for no cache.")


def _map(path: Path, layout: PackedLayout) -> np.ndarray:
    with path.open("rb") as file:
        contents = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    ask_for_huge_pages(contents[layout.sparse_bytes :])
    return contents


def _map_if_whole(path: Path, stamp: bytes, layout: PackedLayout) -> np.ndarray | None:
    try:
        contents = _map(path, layout)
    except (OSError, ValueError):  # absent, or empty
        return None
    is_whole = len(contents) == layout.size + 2 * _HASH_BYTES and contents[-_HASH_BYTES:].tobytes() == stamp
    return contents if is_whole else None


def _stored_checksum(contents: np.ndarray) -> bytes:
    return contents[-2 * _HASH_BYTES : -_HASH_BYTES].tobytes()


def _read(path: Path, stamp: bytes, layout: PackedLayout) -> Entry | None:
    contents = _map_if_whole(path, stamp, layout)
    if contents is None:
        return None
    digest = checksum(contents[: layout.size], layout.sparse_bytes)
    if digest != _stored_checksum(contents):
        return None
    with contextlib.suppress(OSError):  # a read-only cache is still good to read
        os.utime(path)
    return contents[: layout.size], digest


def _write(
    path: Path, stamp: bytes, layout: PackedLayout, fill: Fill, limit: int, expected: bytes | None = None
) -> Entry:
    """Nothing is synced: what a power cut leaves fails its checksum."""
    partial = path.with_suffix(".partial")
    try:
        partial.unlink(missing_ok=True)
        with partial.open("x+b") as file:
            with FileLock(path.with_name("lock")):  # so that two writers cannot overrun the limit
                _make_room(path, layout.size + 2 * _HASH_BYTES, limit)
                buffer = map_new(file, layout.size, spare=2 * _HASH_BYTES)
            ask_for_huge_pages(buffer[layout.sparse_bytes :])
            fill(buffer)
            digest = checksum(buffer, layout.sparse_bytes)
            if expected and digest != expected:
                raise _DamagedError
            file.seek(layout.size)
            file.write(digest + stamp)
        contents = _map(partial, layout)  # before another writer can evict it
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return contents[: layout.size], digest


def _make_room(path: Path, size: int, limit: int) -> None:
    """Keeps the most recently used entries, and the copies that other nodes' replicas are about to want."""
    folder = path.parent
    being_written = sum(
        map(_size_unless_abandoned, set(folder.glob("*.partial")) - {path.with_suffix(".partial")})
    )
    copies = _copies(path)
    needed = size * (1 + len(copies)) + being_written
    if needed > limit:
        raise OSError(f"they need {needed / 2**30:.2f} GiB, more than {_LIMIT_VARIABLE} allows")
    others = set(folder.glob("*.packed")) - copies
    for other in sorted(others, key=lambda each: each.stat().st_mtime_ns, reverse=True):
        needed += other.stat().st_size
        if needed > limit:
            other.unlink()


def _size_unless_abandoned(partial: Path) -> int:
    """A writer holds its entry's lock for as long as it lives."""
    with contextlib.suppress(FileNotFoundError):  # it has just been finished
        try:
            with _lock_of(partial).acquire(timeout=0):
                partial.unlink()
        except Timeout:
            return partial.stat().st_size
    return 0
