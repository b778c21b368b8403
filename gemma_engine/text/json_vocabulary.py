"""Vocabularies run by `tokenizers`: from a tokenizer.json, or BPE rebuilt from a GGUF."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

import tokenizers

from gemma_engine.text.vocabulary import SPACE, Vocabulary, sentencepiece_bytes

# Byte-level BPE writes a visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_HIDDEN)
}

GGUF_UNKNOWN = 2
GGUF_CONTROL = 3
GGUF_USER_DEFINED = 4

# Where runs of spaces are dropped, a token may stand for any length of text. It is allowed so much.
LOSSY_TOKEN_BYTES = 128


class JsonVocabulary(Vocabulary):
    def __init__(self, source: str, markers: Collection[str] = ()) -> None:
        """`markers` become special tokens, if the vocabulary has them."""
        spec = tokenizers.Tokenizer.from_str(source)
        spec.padding = spec.truncation = None
        self._compiled = spec.compile()
        if missed := [piece for piece in markers if self._is_ordinary(piece)]:
            spec.add_special_tokens(missed)
            self._compiled = spec.compile()

        byte_level = _is_byte_level(spec.decoder)
        spell = _byte_level_bytes if byte_level else sentencepiece_bytes
        if isinstance(spec.decoder, tokenizers.decoders.WordPiece):
            spell = _word_piece_bytes
        self._bytes = {token: spell(piece) for piece, token in self._compiled.get_vocab().items()}
        added = self._compiled.added_tokens
        if byte_level:  # added tokens are written as they are
            self._bytes |= {token: entry.content.encode() for token, entry in added.items()}
        longest = max(map(len, self._bytes.values()))
        drops_spaces = len(self.encode(f"a{' ' * 10 * longest}a")) < 10
        super().__init__(
            specials={entry.content: token for token, entry in added.items() if entry.special},
            digest=hashlib.sha256(source.encode()).hexdigest(),
            max_token_bytes=max(longest, LOSSY_TOKEN_BYTES) if drops_spaces else longest,
        )

    def encode(self, text: str) -> list[int]:
        # In one call, since the rules for spaces beside special tokens are the library's to apply.
        return self._compiled.encode(text, add_special_tokens=False).ids

    def encode_plain(self, text: str) -> list[int]:
        return self._compiled.encode(text, add_special_tokens=False, encode_special_tokens=True).ids

    def token_bytes(self, token: int) -> bytes:
        return self._bytes.get(token, b"")

    def token_id(self, piece: str) -> int | None:
        return self._compiled.token_to_id(piece)

    def leading_token(self) -> int | None:
        """The token that the file's post-processor puts before every text, if any."""
        first = self._compiled.encode("a").ids[:1]
        return first[0] if first != self.encode("a")[:1] else None

    def _is_ordinary(self, piece: str) -> bool:
        token = self.token_id(piece)
        if token is None:
            return False
        entry = self._compiled.added_tokens.get(token)
        return entry is None or not entry.special


def _is_byte_level(decoder: tokenizers.decoders.Decoder | None) -> bool:
    if isinstance(decoder, tokenizers.decoders.Sequence):
        return any(_is_byte_level(decoder[index]) for index in range(len(decoder)))
    return isinstance(decoder, tokenizers.decoders.ByteLevel)


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return bytes(map(BYTE_OF_LETTER.__getitem__, piece))
    except KeyError:
        return piece.encode()


def _word_piece_bytes(piece: str) -> bytes:
    return (piece.removeprefix("##") if piece.startswith("##") else f" {piece}").encode()


def _byte_level(use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}


def _split_words(number: str, letters: str = r"\p{L}") -> list[dict[str, Any]]:
    """The splitting of Llama 3 and Qwen, which differ only in what makes a number or a word."""
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{number}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _byte_level(use_regex=False)]


# A GGUF only names its pre-tokenizer, in `tokenizer.ggml.pre`.
LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3")
QWEN_NAMES = ("qwen2", "deepseek-r1-qwen", "qwen35")
PRE_TOKENIZERS = {
    "gpt-2": [_byte_level(use_regex=True)],
    "smollm": [{"type": "Digits", "individual_digits": True}, _byte_level(use_regex=True)],
    **dict.fromkeys(LLAMA3_NAMES, _split_words(r"\p{N}{1,3}")),
    **dict.fromkeys(QWEN_NAMES, _split_words(r"\p{N}")),
    "qwen35": _split_words(r"\p{N}", r"\p{L}\p{M}"),
}


def json_from_gguf(metadata: Mapping[str, Any]) -> str:
    """The tokenizer.json that a GGUF's byte-level BPE was converted from."""
    name = metadata["tokenizer.ggml.pre"]
    if name not in PRE_TOKENIZERS:
        raise ValueError(f"its pre-tokenizer {name!r} is not one of {', '.join(PRE_TOKENIZERS)}")
    return _bpe_json(
        metadata,
        special_kinds=(GGUF_CONTROL,),
        options={"ignore_merges": name in LLAMA3_NAMES},
        normalizer={"type": "NFC"} if name in QWEN_NAMES else None,
        pre_tokenizer={"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[name]},
        decoder=_byte_level(use_regex=False),
    )


def unsplit_json_from_gguf(metadata: Mapping[str, Any]) -> str:
    """Likewise for BPE that merges across words, and writes spaces and bytes as SentencePiece does."""
    return _bpe_json(
        metadata,
        # The converter files the markers of calls and thoughts as user-defined.
        special_kinds=(GGUF_CONTROL, GGUF_USER_DEFINED),
        options={"byte_fallback": True},
        normalizer={"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    )


def added_from_gguf(metadata: Mapping[str, Any], special_kinds: Collection[int]) -> list[dict[str, Any]]:
    """The tokens that are matched whole, as a tokenizer.json lists them."""
    pieces = metadata["tokenizer.ggml.tokens"]
    kinds = metadata["tokenizer.ggml.token_type"]
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": token, "content": piece, "special": kind in special_kinds, **exact}
        for token, (piece, kind) in enumerate(zip(pieces, map(int, kinds), strict=True))
        if kind in special_kinds or kind == GGUF_USER_DEFINED
    ]


def _bpe_json(
    metadata: Mapping[str, Any], special_kinds: Collection[int], options: Mapping[str, bool], **stages: Any
) -> str:
    added = added_from_gguf(metadata, special_kinds)
    vocab = {piece: token for token, piece in enumerate(metadata["tokenizer.ggml.tokens"])}
    merges = list(metadata["tokenizer.ggml.merges"])
    model = {"type": "BPE", "vocab": vocab, "merges": merges, **options}
    return json.dumps({"version": "1.0", "added_tokens": added, **stages, "model": model})
