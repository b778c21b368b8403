"""Ends a replica whose engine has failed or hung. Its routers notice at once, and Serve replaces it."""

import logging
import os
import time

from deployments.replica.engine_thread import EngineThread

logger = logging.getLogger(__name__)

HUNG_S = 20.0  # without one tile of a kernel finishing, which takes under a second in the longest context


def exit_if_hung(engine: EngineThread) -> None:
    if engine.stalled_for(time.monotonic()) > HUNG_S:
        exit_replica(TimeoutError(f"the engine has computed nothing for {HUNG_S:g} s"))


def exit_replica(error: Exception) -> None:
    """A failed or hung step has taken the cache, so there is nothing to save."""
    logger.critical("The engine failed, so this replica exits.", exc_info=error)
    logging.shutdown()
    os._exit(1)
