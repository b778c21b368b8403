import random
from array import array
from dataclasses import replace

import pytest

from gemma_engine.core.budget import Pacer
from gemma_engine.speculation import DraftRequest, PromptLookup
from gemma_engine.speculation.prompt_lookup import look_up
from gemma_engine.types import Experts, LayerSpec, ModelConfig, Rope


@pytest.mark.parametrize(
    ("tokens", "limit", "expected"),
    [
        ([1, 2], 7, None),
        ([1, 2, 3, 4, 5, 6, 9, 2, 3], 7, None),
        ([1, 2, 3, 4, 5, 6, 1, 2, 3], 2, (3, [4, 5])),
        ([*range(30), *range(6)], 4, (6, [6, 7, 8, 9])),
        ([*range(30), *range(12)], 3, (12, [12, 13, 14])),
        ([1, 2] * 8, 7, (12, [1, 2, 1, 2, 1, 2, 1])),
        ([256, 256, 256, 0, 5, 1, 1, 1], 7, None),  # the bytes of 1, 1, 1 occur one byte into the list
    ],
)
def test_matches(tokens, limit, expected):
    assert look_up(array("i", tokens), limit) == expected


def time_to_write(prompt, reply, row_price):
    """With the lookup, as a share of the time without it."""
    lookup = PromptLookup()
    tokens = array("i", prompt)
    text = [*prompt, *reply]
    time = 0
    while len(tokens) < len(text):
        guesses = lookup.propose({"a": DraftRequest(None, tokens, 7, row_price)})["a"]
        time += 1 + row_price * len(guesses)
        for guess in (*guesses, None):
            tokens.extend(text[len(tokens) : len(tokens) + 1])
            if guess != tokens[-1]:
                break
    return time / len(reply)


def misleading(length):
    """Rows that begin with the same three tokens, after which comes anything."""
    chance = random.Random(0)
    return [token for _ in range(length // 4) for token in (1, 2, 3, chance.randrange(10, 10**6))]


@pytest.mark.parametrize("row_price", [0.11, 0.25, 0.47, 0.9])
def test_matches_that_mislead_cost_under_three_percent(row_price):
    assert time_to_write([0], misleading(200), row_price) < 1.03


def test_a_sequence_that_has_misled_is_guessed_again_once_it_copies():
    passage = list(range(100, 500))
    rows = misleading(200)
    # At best, eight tokens come of a step that costs 1 + 7 * 0.11, which is 0.22 each.
    assert time_to_write(passage, rows + passage, 0.11) < (200 * 1.03 + 400 * 0.26) / 600


def test_a_row_is_priced_by_what_it_reads():
    """As in the scheduler's tests, a token at position p is 1 + p / 160 of work, and a step is 8 more."""
    dense = LayerSpec(heads=2, kv_heads=2, head_dim=32, ffn_width=128, query_scale=1, rope=Rope(1e4))
    routed = replace(dense, ffn_width=64, experts=Experts(count=16, chosen=2, width=32))  # 30% of a token's
    pacer, with_experts = (Pacer(ModelConfig("any", 3, 64, 4096, (spec,)), 1) for spec in (dense, routed))
    assert pacer.row_price(0, [0]) == pytest.approx(1 / 9)
    assert pacer.row_price(0, [0, 0]) == pytest.approx(2 / 10)
    assert pacer.row_price(1120, [1120]) == pytest.approx(8 / 16)
    at_q4 = Pacer(ModelConfig("any", 3, 64, 4096, (dense,)), 1, "q4")
    assert at_q4.row_price(0, [0]) == pytest.approx(1 / (1 + 8 * (18 / 32) ** 2))
    assert with_experts.row_price(0, [0]) == pytest.approx((1 + 0.3 * 8) / 9)
