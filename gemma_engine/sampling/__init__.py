"""From rows of logits to tokens and logprobs. A row's result depends on no other, so no batch can change it.

Like the ops, a `Sampler` exists twice: `native` calls the kernels, and `reference` is plain NumPy.
"""

from gemma_engine.sampling.draw import SHORTLIST, Draw, fits_shortlist, uniform
from gemma_engine.sampling.scores import Sampler, Scores

__all__ = ["SHORTLIST", "Draw", "Sampler", "Scores", "fits_shortlist", "uniform"]
