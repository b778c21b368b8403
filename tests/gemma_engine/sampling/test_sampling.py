from array import array
from collections import Counter

import numpy as np
import pytest

from gemma_engine.sampling import Scores, draw, uniform
from gemma_engine.speculation import draft
from gemma_engine.types import Sampling

SCORES = Scores(np.log(np.array([0.1, 0.4, 0.2, 0.3], np.float32)) + 7)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [1, 4, 2, 3]),
        (Sampling(temperature=0), [0, 1, 0, 0]),
        (Sampling(temperature=1e-320), [0, 1, 0, 0]),
        (Sampling(temperature=0.5), [1, 16, 4, 9]),
        (Sampling(top_k=2), [0, 4, 0, 3]),
        (Sampling(top_k=100), [1, 4, 2, 3]),
        (Sampling(top_p=0.75), [0, 4, 2, 3]),
        (Sampling(min_p=0.6), [0, 4, 0, 3]),
        (Sampling(temperature=0.5, top_k=3, min_p=0.2), [0, 16, 4, 9]),
        (Sampling(top_p=0), [0, 1, 0, 0]),
        (Sampling(top_k=3, top_p=0.75), [0, 4, 0, 3]),  # 7/9 of what top_k left
        (Sampling(temperature=0.5, top_p=0.8), [0, 16, 0, 9]),
    ],
)
def test_the_distribution(sampling, weights):
    counts = Counter(draw(SCORES, sampling, (i + 0.5) / 1000) for i in range(1000))
    assert [counts[token] / 1000 for token in range(4)] == pytest.approx(
        np.divide(weights, sum(weights)), abs=0.002
    )


def test_top_p_zero_of_equal_logits_takes_the_first():
    assert draw(Scores(np.zeros(49, np.float32)), Sampling(top_p=0), 0.9) == 0


def test_logprobs_are_normalised_and_ranked():
    logprob = SCORES.logprob(0, alternatives=2)
    assert logprob.value == pytest.approx(np.log(0.1), abs=1e-6)
    assert [token for token, _ in logprob.top] == [1, 3]
    assert SCORES.logprob(1, 1).value == logprob.top[0][1]


def test_chances_are_uniform_over_seeds_and_positions():
    chances = [uniform(seed, position) for seed in range(-50, 50) for position in range(100)]
    assert len(set(chances)) == 10_000
    assert np.histogram(chances, 10, (0, 1))[0] == pytest.approx(1000, abs=120)


@pytest.mark.parametrize(
    ("tokens", "limit", "expected"),
    [
        ([1, 2], 7, []),
        ([1, 2, 3, 4, 5, 6, 9, 2, 3], 7, []),
        ([1, 2, 3, 4, 5, 6, 1, 2, 3], 7, [4, 5]),
        ([*range(30), *range(6)], 7, [6, 7, 8, 9]),
        ([*range(30), *range(12)], 3, [12, 13, 14]),
        ([1, 2] * 8, 7, [1, 2, 1, 2, 1, 2, 1]),
        ([256, 256, 256, 0, 5, 1, 1, 1], 7, []),  # the bytes of 1, 1, 1 occur one byte into the list
    ],
)
def test_drafts(tokens, limit, expected):
    assert draft(array("i", tokens), limit) == expected
