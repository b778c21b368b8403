"""What a tokenizer needs from the library that does its splitting."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping

SPACE = "\u2581"  # how SentencePiece writes a space
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary(ABC):
    """Turns text into ids and ids into bytes. It adds no BOS and knows no chat format."""

    def __init__(self, specials: Mapping[str, int], digest: str, max_token_bytes: int) -> None:
        self.specials = dict(specials)
        self.digest = digest
        self.max_token_bytes = max_token_bytes
        spellings = map(re.escape, sorted(specials, key=len, reverse=True))
        self.special_pattern = re.compile(f"({'|'.join(spellings) or '(?!)'})")

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """Encode text so that no special token comes out, whatever it spells."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes: ...

    @abstractmethod
    def token_id(self, piece: str) -> int | None: ...

    def encode(self, text: str) -> list[int]:
        """Encode text in which a special token's spelling is that token."""
        return self.encode_spans(self.special_pattern.split(text))

    def encode_spans(self, spans: list[str]) -> list[int]:
        """Encode plain text and special tokens' spellings, which take turns, plain text first."""
        tokens: list[int] = []
        for index, span in enumerate(spans):
            tokens += [self.specials[span]] if index % 2 else self.encode_plain(span)
        return tokens


def sentencepiece_bytes(piece: str) -> bytes:
    """The bytes that a piece stands for, in a vocabulary that falls back on `<0xNN>`."""
    byte = BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE, " ").encode()
