"""Between people's words and the tokens that the lens knows."""

import numpy as np

from gemma_engine.errors import RequestError
from gemma_engine.text import Tokenizer


def single_token_forms(tokenizer: Tokenizer, word: str, param: str) -> tuple[int, ...]:
    """The word in any case, with a leading space and without. The form most likely meant comes first."""
    bare = word.strip()
    cases = (bare, bare.lower(), bare.capitalize(), bare.upper())
    spellings = [space + case for case in cases for space in (" ", "")] if bare else [word]
    encoded = [tokenizer.encode(spelling) for spelling in spellings]
    if forms := tuple(dict.fromkeys(tokens[0] for tokens in encoded if len(tokens) == 1)):
        return forms
    pieces = ", ".join(repr(tokenizer.decode([token])) for token in encoded[0])
    raise RequestError(
        f"{word!r} is not one token in any case or spacing: choose a commoner word"
        + (f", or one of its pieces, {pieces}" if pieces else ""),
        param,
        "not_a_single_token",
    )


def word_tokens(tokenizer: Tokenizer, vocab_size: int) -> np.ndarray:
    """The ids of a space followed by three or more letters."""
    texts = (tokenizer.token_bytes(token).decode(errors="replace") for token in range(vocab_size))
    return np.flatnonzero([len(text) > 3 and text[0] == " " and text[1:].isalpha() for text in texts])
