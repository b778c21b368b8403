"""How the commands speak to the person who runs them."""

import logging
import sys
from pathlib import Path

from serve_app.text_files import read_text

INTERRUPTED = 130  # the exit status after a signal


class UsageError(Exception):
    """The command cannot run as given. The message names the cause and the remedy."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def read_user_text(path: Path) -> str:
    try:
        return read_text(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"cannot read {path}: save it as UTF-8 or UTF-16 text") from None


def show_engine_progress() -> None:
    logger = logging.getLogger("gemma_engine")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
