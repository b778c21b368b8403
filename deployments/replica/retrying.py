"""Serve gives up on a deployment after a few failed starts, so a replica waits out what can heal."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from gemma_engine.errors import DownloadError

logger = logging.getLogger(__name__)

FIRST_PAUSE_S = 1.0
LONGEST_PAUSE_S = 60.0

T = TypeVar("T")


def keep_trying(load: Callable[[], T]) -> T:
    pause = FIRST_PAUSE_S
    while True:
        try:
            return load()
        except DownloadError as error:
            logger.warning("%s Trying again in %g s.", error, pause)
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_S)
