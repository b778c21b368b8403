"""Both samplers, on distributions that are worked out by hand, and then against each other."""

from array import array
from collections import Counter
from functools import partial

import numpy as np
import pytest

from gemma_engine.kernels import runnable_variants
from gemma_engine.sampling import Draw, Scores, native, reference, uniform
from gemma_engine.types import Penalties, Sampling

SCORES = Scores(np.log(np.array([0.1, 0.4, 0.2, 0.3], np.float32)) + 7)
SAMPLERS = {name: partial(native.sample, name) for name in runnable_variants()}


@pytest.fixture(params=[*SAMPLERS, "reference"])
def sample(request):
    return SAMPLERS.get(request.param, reference.sample)


def shares(sample, scores, draw, count=1000):
    draws = [draw._replace(chance=(i + 0.5) / count) for i in range(count)]
    counts = Counter(row.token for row in sample([scores] * count, draws))
    return np.array([counts[token] / count for token in range(len(scores.logits))])


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [1, 4, 2, 3]),
        (Sampling(temperature=0), [0, 1, 0, 0]),
        (Sampling(temperature=1e-320), [0, 1, 0, 0]),
        (Sampling(temperature=1e30), [1, 1, 1, 1]),
        (Sampling(temperature=0.5), [1, 16, 4, 9]),
        (Sampling(top_k=2), [0, 4, 0, 3]),
        (Sampling(top_k=100), [1, 4, 2, 3]),
        (Sampling(top_p=0.75), [0, 4, 2, 3]),
        (Sampling(min_p=0.6), [0, 4, 0, 3]),
        (Sampling(min_p=1), [0, 1, 0, 0]),
        (Sampling(temperature=0.5, top_k=3, min_p=0.2), [0, 16, 4, 9]),
        (Sampling(top_p=0), [0, 1, 0, 0]),
        (Sampling(top_k=3, top_p=0.75), [0, 4, 0, 3]),  # 7/9 of what top_k left
        (Sampling(temperature=0.5, top_p=0.8), [0, 16, 0, 9]),
    ],
)
def test_the_distribution(sample, sampling, weights):
    count = (
        1000 if sampling.top_p == 1 or sampling.top_k else 10_000
    )  # a token outside the nucleus is drawn again, at random
    found = shares(sample, SCORES, Draw(sampling), count)
    assert found == pytest.approx(np.divide(weights, sum(weights)), abs=0.003)
    assert (found > 0).tolist() == [weight > 0 for weight in weights]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [4, -4, 2, 1]),
        ({"bias": (array("i", [3, 0]), array("f", [5, -1]))}, [3, -4, 2, 6]),
        ({"bias": (array("i", [3]), array("f", [-np.inf]))}, [4, -4, 2, -np.inf]),
        ({"penalties": Penalties(presence=0.5)}, [4, -4.5, 1.5, 1]),
        ({"penalties": Penalties(frequency=0.5)}, [4, -4.5, 1, 1]),
        ({"penalties": Penalties(repetition=2)}, [2, -8, 1, 1]),
        ({"allowed": np.array([0b0110], np.uint16)}, [-np.inf, -4, 2, -np.inf]),
    ],
)
def test_after_the_prompt_0_and_the_reply_2_1_2(sample, fields, expected):
    scores = Scores(np.array([4, -4, 2, 1], np.float32))
    draw = Draw(Sampling(temperature=3), history=array("i", [0, 2, 1, 2]), prompt_length=1, **fields)
    weights = np.exp(np.divide(expected, 3))
    assert shares(sample, scores, draw) == pytest.approx(weights / weights.sum(), abs=0.002)
    assert scores.logits.tolist() == [4, -4, 2, 1]  # logprobs are read from them afterwards


@pytest.mark.parametrize("variant", SAMPLERS)
@pytest.mark.parametrize(
    "sampling",
    [Sampling(), Sampling(top_p=0.9), Sampling(0.7, min_p=0.01), Sampling(top_k=300, top_p=0.99)],
    ids=str,
)
def test_the_kernels_filter_a_large_vocabulary_as_the_reference_does(variant, sampling):
    scores = Scores(2 * np.random.default_rng(0).standard_normal(1003, np.float32))
    ours, expected = (
        shares(each, scores, Draw(sampling), 4000) for each in (SAMPLERS[variant], reference.sample)
    )
    assert ours == pytest.approx(expected, abs=0.003 if sampling.top_p == 0.9 else 1.1 / 4000)
    assert scores.logits[ours > 0].min() == pytest.approx(scores.logits[expected > 0].min(), abs=0.5)


def test_top_p_zero_of_equal_logits_takes_the_first(sample):
    [row] = sample([Scores(np.zeros(49, np.float32))], [Draw(Sampling(top_p=0), 0.9)])
    assert row.token == 0


@pytest.mark.parametrize("logits", [[0, np.nan, 1], [0, np.inf, 1], [-np.inf] * 3], ids=str)
@pytest.mark.parametrize("draw", [Draw(Sampling()), Draw(Sampling(top_k=2)), Draw(alternatives=1)])
def test_logits_that_are_not_finite_are_reported(sample, logits, draw):
    [row] = sample([Scores(np.array(logits * 20, np.float32))], [draw])
    assert not row.is_finite


def test_logprobs_are_normalised_and_ranked(sample):
    [row] = sample([SCORES], [Draw(alternatives=2)])
    logprob = row.logprob(0)
    assert logprob.value == pytest.approx(np.log(0.1), abs=1e-6)
    assert [token for token, _ in logprob.top] == [1, 3]
    assert row.logprob(1).value == logprob.top[0][1]


def test_chances_are_uniform_over_seeds_and_positions():
    chances = [uniform(seed, position) for seed in range(-50, 50) for position in range(100)]
    assert len(set(chances)) == 10_000
    assert np.histogram(chances, 10, (0, 1))[0] == pytest.approx(1000, abs=120)
