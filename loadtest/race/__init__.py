"""gemma-serve against llama-server, over HTTP, on the same files and cores: `python -m loadtest.race`."""


class RaceError(Exception):
    """A contender did not start, or did not do exactly the work asked of it."""
