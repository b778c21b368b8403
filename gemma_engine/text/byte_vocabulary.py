"""A vocabulary that needs no file, for models with random weights."""

from collections.abc import Mapping

from gemma_engine.text.vocabulary import Vocabulary

FIRST_BYTE = 238  # no special token may have a byte's id
SYLLABLES = [consonant + vowel for consonant in "bdklmnrst" for vowel in "aeiou"]


class ByteVocabulary(Vocabulary):
    """One token for each byte. Any other id reads as a made-up word, so that every reply has text."""

    def __init__(self, specials: Mapping[str, int]) -> None:
        super().__init__(specials, digest="bytes", max_token_bytes=max(map(len, specials)))
        self._spellings = {token: piece.encode() for piece, token in specials.items()}

    def encode_plain(self, text: str) -> list[int]:
        return [FIRST_BYTE + byte for byte in text.encode()]

    def token_bytes(self, token: int) -> bytes:
        if token in self._spellings:
            return self._spellings[token]
        if 0 <= token - FIRST_BYTE < 256:
            return bytes([token - FIRST_BYTE])
        high, low = divmod(token, len(SYLLABLES))
        return f" {SYLLABLES[low]}{SYLLABLES[high % len(SYLLABLES)]}".encode()

    def token_id(self, piece: str) -> int | None:
        tokens = self.encode(piece)
        return tokens[0] if len(tokens) == 1 else None
