"""Where the project keeps what it can make again."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """The cache folder, which may not exist yet."""
    if chosen := os.environ.get("GEMMA_SERVE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gemma-serve"
