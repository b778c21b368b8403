"""A model that a hub has agreed to give, and the download of it."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from shutil import disk_usage

from gemma_engine.errors import DownloadError, ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.system.memory import GIB

logger = logging.getLogger(__name__)

Check = Callable[[Checkpoint], object]  # is given a model's shapes, and raises if it would not fit

LONG_DOWNLOAD_BYTES = GIB // 4
RETRY_PAUSES_S = (2.0, 10.0)


@dataclass(frozen=True)
class Remote:
    name: str  # which means these very files on any machine
    get: Callable[[], Path]  # keeps what it has got if it fails, and goes on from there
    missing_bytes: int = 0
    cache: Path = Path()
    outline: Callable[[], Checkpoint | None] = lambda: None  # its shapes, from little or no download

    def download(self, check: Check | None = None) -> Path:
        if self.missing_bytes > LONG_DOWNLOAD_BYTES:
            self._check_disk()
            if check and (outline := self.outline()):
                check(outline)
        for pause in RETRY_PAUSES_S:
            try:
                return self.get()
            except DownloadError as error:
                logger.warning("%s Trying again in %g s.", error, pause)
                time.sleep(pause)
        return self.get()

    def _check_disk(self) -> None:
        cache = self.cache.absolute()
        free = disk_usage(next(filter(Path.exists, (cache, *cache.parents)))).free
        if free < self.missing_bytes:
            raise ModelError(
                f"Too little disk: {self.name} needs {self.missing_bytes / GIB:.1f} GiB, and {cache} has "
                f"{free / GIB:.1f} GiB free. Make room, or move the cache with HF_HOME or KAGGLEHUB_CACHE."
            )


def unreachable(name: str, hub: str, error: BaseException, status: int | None) -> DownloadError:
    reason = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
    return DownloadError(
        f"Cannot download {name} from {hub} ({reason}). "
        "Check the network and the free disk space, or give the path of a copy."
    )
