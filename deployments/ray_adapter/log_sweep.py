"""Every replica that has ever run leaves a few of Ray's log files, and a model on demand may wake all day."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

SWEEP_S = 3600.0


def sweep_logs(ray_folder: Path, processes: Iterable[psutil.Process]) -> None:
    """Remove those that none of the processes has open, and that nothing has written to for `SWEEP_S`."""
    in_use: set[Path] = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            in_use.update(Path(file.path) for file in process.open_files())
    for path in (ray_folder / "session_latest" / "logs").resolve().rglob("*"):
        if path.is_file() and path not in in_use and path.stat().st_mtime < time.time() - SWEEP_S:
            path.unlink()
