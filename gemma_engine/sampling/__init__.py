"""From one row's logits to a token. Works a row at a time, on the host, so that no batch can change it."""

from gemma_engine.sampling.adjust import adjustments
from gemma_engine.sampling.draw import draw, fits_shortlist, uniform
from gemma_engine.sampling.scores import SHORTLIST, Scores

__all__ = ["SHORTLIST", "Scores", "adjustments", "draw", "fits_shortlist", "uniform"]
