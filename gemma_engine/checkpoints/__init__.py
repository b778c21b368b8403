"""From a model's name to its packed weights: `fetch`, then `open_checkpoint`, then `load_weights`."""

from gemma_engine.checkpoints.checkpoint import Checkpoint
from gemma_engine.checkpoints.formats import open_checkpoint
from gemma_engine.checkpoints.layout import packed_bytes
from gemma_engine.checkpoints.sources import fetch
from gemma_engine.checkpoints.weights import Weights, load_weights

__all__ = ["Checkpoint", "Weights", "fetch", "load_weights", "open_checkpoint", "packed_bytes"]
