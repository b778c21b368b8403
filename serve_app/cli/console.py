"""How the commands speak to the person who runs them."""

import logging
import sys


class UsageError(Exception):
    """The command cannot run as given. The message names the cause and the remedy."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def show_engine_progress() -> None:
    logger = logging.getLogger("gemma_engine")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
