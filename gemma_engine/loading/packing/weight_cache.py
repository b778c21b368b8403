"""Packed weights on disk, mapped read-only, so that a restart packs nothing and replicas share their pages.

An entry is one file: the packed bytes, their checksum, and a hash of the state of their source. It appears
by a rename and is never written again, so replacing or evicting it does not disturb those who have it mapped.
"""

import contextlib
import logging
import math
import mmap
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock

from gemma_engine.errors import ModelError
from gemma_engine.loading.packing.file_pages import checksum, map_new
from gemma_engine.loading.packing.layout import PackedLayout
from gemma_engine.system.paths import cache_dir
from gemma_engine.system.topology import numa_nodes

logger = logging.getLogger(__name__)

_LIMIT_VARIABLE = "GEMMA_SERVE_WEIGHT_CACHE_GIB"
_DEFAULT_LIMIT_GIB = 64  # for each NUMA node: it holds 27b at bf16
_HASH_BYTES = 16

Entry = tuple[np.ndarray, bytes]  # the packed bytes and their checksum


def load_cached(
    key: str, numa_node: int, state: str, layout: PackedLayout, fill: Callable[[np.ndarray], None]
) -> Entry | None:
    """Map the entry for `key`; `fill` writes it first if it is absent, damaged or of another `state`.

    Gives None if the cache cannot hold it.
    """
    limit = _limit_bytes()
    if not limit:
        return None
    folder = cache_dir() / "weights"
    name = xxhash.xxh3_128_hexdigest(os.fsencode(key))
    path = folder / f"{name}.{numa_node}.packed"
    stamp = xxhash.xxh3_128_digest(os.fsencode(state))
    if entry := _read(path, stamp, layout):
        return entry
    file_size = layout.size + 2 * _HASH_BYTES
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):  # one for all entries, so that two writers cannot overrun the limit
            if entry := _read(path, stamp, layout):
                return entry
            if path.exists():
                logger.warning("The cached weights in %s are stale or damaged; packing them again", path)
                path.unlink()
            copies = set(folder.glob(f"{name}.*.packed"))  # which other nodes' replicas are about to want
            needed = file_size * (1 + len(copies))
            if needed > limit:
                raise OSError(f"they need {needed / 2**30:.2f} GiB, more than {_LIMIT_VARIABLE} allows")
            _evict(folder, keep_bytes=limit - needed, spared=copies)
            return _write(path, stamp, layout, fill)
    except OSError as error:
        logger.warning(
            "Cannot cache the packed weights in %s: %s. Loading them into memory, where replicas cannot "
            "share them; GEMMA_SERVE_CACHE chooses another folder.",
            folder,
            error,
        )
        return None


def _limit_bytes() -> int:
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GIB * numa_nodes()
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 2**30)
    raise ModelError(f"{_LIMIT_VARIABLE} is {text!r}. Set it to a number of GiB, or to 0 for no cache.")


def _map(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _read(path: Path, stamp: bytes, layout: PackedLayout) -> Entry | None:
    size = layout.size
    try:
        contents = _map(path)
    except (OSError, ValueError):  # absent, or empty
        return None
    if len(contents) != size + 2 * _HASH_BYTES or contents[-_HASH_BYTES:].tobytes() != stamp:
        return None
    digest = checksum(contents[:size], layout.sparse_bytes)
    if contents[size:-_HASH_BYTES].tobytes() != digest:
        return None
    with contextlib.suppress(OSError):  # a read-only cache is still good to read
        os.utime(path)
    return contents[:size], digest


def _write(path: Path, stamp: bytes, layout: PackedLayout, fill: Callable[[np.ndarray], None]) -> Entry:
    """Nothing is synced: what a power cut leaves fails its checksum."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("x+b") as file:
            buffer = map_new(file, layout.size, spare=2 * _HASH_BYTES)
            fill(buffer)
            digest = checksum(buffer, layout.sparse_bytes)
            file.seek(layout.size)
            file.write(digest + stamp)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return _map(path)[: layout.size], digest


def _evict(folder: Path, keep_bytes: int, spared: set[Path]) -> None:
    """Keep the most recently used entries. Under the lock, a partial file is that of a writer that died."""
    for partial in folder.glob("*.partial"):
        partial.unlink()
    for path in sorted(
        set(folder.glob("*.packed")) - spared, key=lambda path: path.stat().st_mtime_ns, reverse=True
    ):
        keep_bytes -= path.stat().st_size
        if keep_bytes < 0:
            path.unlink()
