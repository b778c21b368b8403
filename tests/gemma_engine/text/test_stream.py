import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemma_engine.errors import RequestError
from gemma_engine.loading import open_checkpoint
from gemma_engine.text import TextStream

seeded = settings(derandomize=True, max_examples=300, deadline=None)
LETTERS = "abé\U0001fae9"


class Pieces:
    """A tokenizer whose tokens are their own bytes."""

    def token_bytes(self, token):
        return token


def deltas(pieces, stop=()):
    stream = TextStream(Pieces(), stop)
    return [*map(stream.push, pieces), stream.flush()], stream.stopped


@st.composite
def cut_texts(draw):
    """A text, and its bytes cut anywhere."""
    text = draw(st.text(LETTERS, max_size=16))
    data = text.encode()
    cuts = sorted(draw(st.lists(st.integers(0, len(data)))))
    return text, [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@pytest.mark.parametrize(
    ("pieces", "stop", "expected", "stopped"),
    [
        ([b"a\xf0", b"\x9f\xab", b"\xa9b"], [], ["a", "", "\U0001fae9b", ""], False),
        ([b"a", b"\xf0\x9f"], [], ["a", "", ""], False),
        ([b"one\nQ", b":", b"two"], ["Q:"], ["one\n", "", "", ""], True),
        ([b"xQ", b"R"], ["Q:"], ["x", "QR", ""], False),
        ([b"xQ"], ["Q:"], ["x", "Q"], False),
        ([b"aa", b"a", b"b"], ["aab"], ["", "a", "", ""], True),
        ([b"xabc"], ["b", "abc"], ["x", ""], True),
        ([b"x"], [""], ["x", ""], False),
    ],
)
def test_worked_examples(pieces, stop, expected, stopped):
    assert deltas(pieces, stop) == (expected, stopped)


@seeded
@given(cut_texts(), st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=6))
def test_a_reply_is_the_text_before_a_stop_string(cut_text, stop):
    text, pieces = cut_text
    expected, matched = text, False
    for count in range(len(pieces) + 1):
        so_far = b"".join(pieces[:count]).decode(errors="ignore")
        if starts := [so_far.index(string) for string in stop if string in so_far]:
            expected, matched = so_far[: min(starts)], True
            break
    sent, stopped = deltas(pieces, stop)
    assert ("".join(sent), stopped) == (expected, matched)


@seeded
@given(cut_texts(), st.text(LETTERS, min_size=1, max_size=4))
def test_only_the_start_of_a_stop_string_is_held_back(cut_text, stop):
    stream, sent, data = TextStream(Pieces(), [stop]), "", b""
    for piece in cut_text[1]:
        sent, data = sent + stream.push(piece), data + piece
        assert stream.stopped or stop.startswith(data.decode(errors="ignore").removeprefix(sent))


@seeded
@given(st.lists(st.integers(0, 600)))
def test_deltas_add_up_to_the_unstreamed_text_even_for_invalid_bytes(tokens):
    tokenizer = open_checkpoint("random:270m").tokenizer
    stream = TextStream(tokenizer)
    assert "".join([*map(stream.push, tokens), stream.flush()]) == tokenizer.decode(tokens)


def test_gemma_sends_a_four_token_character_whole(gemma):
    stream = TextStream(gemma)
    assert [stream.push(token) for token in gemma.encode("\U0001fae9")] == ["", "", "", "\U0001fae9"]


def test_a_lone_surrogate_cannot_be_a_stop_string():
    with pytest.raises(RequestError, match="stop holds"):
        TextStream(Pieces(), ["\udc00"])
