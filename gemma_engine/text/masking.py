"""Keeps a user's text from spelling a special token while a chat is rendered and split."""

import re
from collections.abc import Mapping
from typing import Any

from gemma_engine.errors import RequestError
from gemma_engine.text.vocabulary import Vocabulary

MASK = "\ud800"  # put inside a token's spelling. It is a lone surrogate, which no accepted text contains


class Masker:
    def __init__(self, vocabulary: Vocabulary) -> None:
        # The first character of each special token, even where two overlap.
        self._special_start = re.compile(f"(?={vocabulary.special_pattern.pattern}).", re.DOTALL)
        self._beginnings = {piece[:end] for piece in vocabulary.specials for end in range(1, len(piece))}
        self._longest = max(map(len, self._beginnings), default=0)

    def __call__(self, value: Any, param: str) -> Any:
        """A copy of any JSON value, with all its strings masked."""
        if isinstance(value, Mapping):
            return {self(key, param): self(item, param) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item, param) for item in value]
        if not isinstance(value, str):
            return value
        check_unicode(value, param)
        text = self._special_start.sub(rf"\g<0>{MASK}", value)
        # A template may trim it and put another string next, which could finish what this one begins.
        end = len(text.rstrip())
        is_unfinished = any(
            text[start:end] in self._beginnings for start in range(max(0, end - self._longest), end)
        )
        return text[:end] + MASK + text[end:] if is_unfinished else text


def check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code_point = ord(text[error.start])
        raise RequestError(
            f"{param} holds U+{code_point:04X}, half of a surrogate pair: send valid Unicode", param
        ) from None
