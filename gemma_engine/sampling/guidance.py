"""Classifier-free guidance: a distribution pushed away from the one that a negative prompt gives."""

from gemma_engine.sampling import Scores


def guide(scores: Scores, negative: Scores, scale: float) -> Scores:
    wanted = scores.log_softmax()
    unwanted = negative.log_softmax()
    return Scores(unwanted + scale * (wanted - unwanted))
