"""From a model's name to its packed weights, with no JAX.

`hubs` says where from (`fetch`), `formats` which bytes (`open_checkpoint`), and `packing` into what
(`load_weights`). `memory_plan` says whether the result will fit.
"""

from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.hubs.sources import fetch, fetch_for
from gemma_engine.loading.opening import open_adapters, open_checkpoint
from gemma_engine.loading.packing.layout import packed_bytes
from gemma_engine.loading.packing.weights import Weights, load_weights

__all__ = [
    "Checkpoint",
    "Weights",
    "fetch",
    "fetch_for",
    "load_weights",
    "open_adapters",
    "open_checkpoint",
    "packed_bytes",
]
