"""The store's files, within a limit on their size and age. Any number of processes may share them.

There is no index, which could disagree with the files. A file's time is that of its last use. A ledger keeps
their total size, and errs only on the high side, so that they need counting only when it passes the limit.
"""

import errno
import fcntl
import math
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from gemma_engine.types import EngineOptions

KEPT_FREE_BYTES = 1 << 30  # of the disk, for other programs
SWEPT_SHARE = 0.9  # of the limit, that is left when it is passed, so that sweeps are rare
ABANDONED_S = 600  # an unfinished file that is this old has lost its writer

_LEDGER_BYTES = 48
_UNFINISHED = ".unfinished"
_OURS = re.compile(r"[0-9a-f]{32}\..+")  # of any model and version; nothing else is counted or removed


class StoredFile(NamedTuple):
    used_at: float
    size: int
    path: str


@dataclass
class _Ledger:
    size: float = math.inf  # until it is known
    swept_at: float = 0.0


class Folder:
    """Every method may raise `OSError`, or block for as long as the disk does."""

    def __init__(
        self, path: str | Path, most_bytes: float = math.inf, most_seconds: float = math.inf
    ) -> None:
        self.path = Path(path)
        self._root = self.path / "gemma-prefixes"  # which is ours to close, as the given folder may not be
        self._most_bytes = most_bytes
        self._most_seconds = most_seconds

    @classmethod
    def of(cls, options: EngineOptions) -> Self:
        assert options.prefix_store
        return cls(options.prefix_store, options.prefix_store_bytes, options.prefix_store_days * 24 * 3600)

    @property
    def sweep_period_s(self) -> float:
        """An expired file is never read, and is removed within twice this."""
        return min(max(self._most_seconds / 20, 1), 1800)

    def create(self) -> None:
        """Only at a start. A folder that vanishes later may have lost its disk, and would fill another."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._ledger():
            pass

    def exists(self) -> bool:
        return self._root.is_dir()

    def has(self, name: bytes) -> bool:
        try:
            return time.time() - self._path_of(name).stat().st_mtime < self._most_seconds
        except FileNotFoundError:
            return False

    def renew(self, name: bytes) -> bool:
        """Count the file as used now. Gives whether it is there."""
        try:
            os.utime(self._path_of(name))
        except FileNotFoundError:
            return False
        return True

    def open(self, name: bytes) -> BinaryIO:
        self._check_owner()
        return self._path_of(name).open("rb")

    @contextmanager
    def writing(self, name: bytes, size: int) -> Iterator[BinaryIO]:
        """The file gets its name only once it is whole."""
        path = self._path_of(name)
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}{_UNFINISHED}")
        try:
            with self._ledger() as ledger:
                self._make_room(ledger, size)
                path.parent.mkdir(mode=0o700, exist_ok=True)
                file = open(unfinished, "xb", opener=_open_privately)  # noqa: SIM115
                file.truncate(size)  # so that a sweep meanwhile counts all of it
            with file:
                yield file
            # A sweep could miss a file that is renamed meanwhile. It may also have removed this one.
            with self._ledger(), suppress(FileNotFoundError):
                unfinished.replace(path)
        finally:
            with suppress(OSError):
                unfinished.unlink()

    def remove(self, name: bytes) -> None:
        path = self._path_of(name)
        with self._ledger() as ledger, suppress(FileNotFoundError):
            size = path.stat().st_size
            path.unlink()
            ledger.size -= size

    def discard_damaged(self, name: bytes) -> None:
        """Without waiting for the ledger, which is then too high until the next sweep."""
        self._path_of(name).unlink(missing_ok=True)

    def sweep_if_due(self) -> None:
        """Unless another process has lately."""
        with self._ledger() as ledger:
            if abs(time.time() - ledger.swept_at) >= self.sweep_period_s or ledger.size > self._most_bytes:
                self._sweep(ledger, self._most_bytes)

    def clear(self) -> None:
        with self._ledger() as ledger:
            self._sweep(ledger, most_bytes=-1)

    def files(self) -> Iterator[StoredFile]:
        self._check_owner()
        for shard in self._root.glob("[0-9a-f][0-9a-f]"):
            with os.scandir(shard) as entries:
                for entry in filter(lambda entry: _OURS.fullmatch(entry.name), entries):
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        yield StoredFile(status.st_mtime, status.st_size, entry.path)

    def _make_room(self, ledger: _Ledger, size: int) -> None:
        if ledger.size == math.inf:
            self._sweep(ledger, self._most_bytes)
        on_disk = ledger.size + shutil.disk_usage(self._root).free - KEPT_FREE_BYTES
        limit = min(self._most_bytes, on_disk)
        if size > limit:
            cause = "its disk is full" if size > on_disk else f"one file of {size:,} bytes is over its limit"
            raise OSError(errno.ENOSPC, cause)
        if ledger.size + size > limit:
            self._sweep(ledger, SWEPT_SHARE * limit - size)
        ledger.size += size

    def _sweep(self, ledger: _Ledger, most_bytes: float) -> None:
        """Removes what has expired, and then what was used longest ago."""
        now = time.time()
        files = sorted(self.files())
        size = sum(file.size for file in files)
        for file in files:
            lifetime = ABANDONED_S if file.path.endswith(_UNFINISHED) else math.inf
            if size > most_bytes or now - file.used_at >= min(lifetime, self._most_seconds):
                Path(file.path).unlink(missing_ok=True)
                size -= file.size
        ledger.size = size
        ledger.swept_at = now

    @contextmanager
    def _ledger(self) -> Iterator[_Ledger]:
        """No other process has it meanwhile."""
        self._root.mkdir(mode=0o700, exist_ok=True)
        self._check_owner()
        with open(self._root / "ledger", "wb+", buffering=0, opener=_open_privately) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            numbers = re.match(rb"(\d+) (\d+) ", file.read(_LEDGER_BYTES))
            ledger = _Ledger(*map(int, numbers.groups())) if numbers else _Ledger()
            # Written over and never truncated, at which ext4 would wait for the disk.
            os.pwrite(file.fileno(), b"unknown, if this process dies now".ljust(_LEDGER_BYTES), 0)
            try:
                yield ledger
            finally:
                text = f"{ledger.size} {int(ledger.swept_at)}"
                os.pwrite(file.fileno(), text.encode().ljust(_LEDGER_BYTES), 0)

    def _check_owner(self) -> None:
        """Another user could plant files, and so choose our replies."""
        status = self._root.lstat()
        if status.st_uid != os.getuid():
            raise PermissionError(errno.EPERM, f"{self._root.name} in it belongs to another user")
        if status.st_mode & 0o077:
            self._root.chmod(0o700)

    def _path_of(self, name: bytes) -> Path:
        text = name.hex()
        return self._root / text[:2] / f"{text}.kv"


def _open_privately(path: str | Path, flags: int) -> int:
    """Creates the file if need be, and never empties it."""
    return os.open(path, flags & ~os.O_TRUNC, 0o600)
