from array import array

import pytest

from gemma_engine.speculation.prompt_lookup import look_up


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
    assert look_up(array("i", tokens), limit) == expected
