"""How loaded an engine is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineStats:
    """A snapshot of an engine's load."""

    running: int  # requests
    waiting: int
    pages: int
    free_pages: int  # counts pages that only the prefix cache still remembers
    preemptions: int
    encoded_spans: int = 0
    loaded_tokens: int = 0  # from the prefix store
    store_faults: int = 0
    memory_bytes: int = 0  # of its whole process, for a replica to fill in
