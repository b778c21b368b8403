"""Vocabularies run by sentencepiece: from a tokenizer.model, or rebuilt from a GGUF's lists."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from gemma_engine.text.vocabulary import SPACE, Vocabulary, sentencepiece_bytes

Kind = ModelProto.SentencePiece  # GGUF numbers its token types in the same way


class SentencePieceVocabulary(Vocabulary):
    def __init__(self, model: Any, markers: Collection[str] = ()) -> None:
        """`markers` become special tokens; sentencepiece would otherwise find them in any text."""
        specials = {}
        longest = 1
        for token, entry in enumerate(model.pieces):
            piece = entry.piece
            longest = max(longest, len(piece.replace(SPACE, " ").encode()))
            if piece in markers and entry.type != Kind.UNKNOWN:
                entry.type = Kind.CONTROL
            if entry.type in (Kind.CONTROL, Kind.UNKNOWN):
                specials[piece] = token
        proto = model.SerializeToString(deterministic=True)
        super().__init__(specials, hashlib.sha256(proto).hexdigest(), longest)
        self._size = len(model.pieces)
        try:
            self._processor = SentencePieceProcessor(model_proto=proto)
        except RuntimeError as error:
            raise ValueError(error) from error

    def encode_plain(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def token_bytes(self, token: int) -> bytes:
        return sentencepiece_bytes(self._processor.id_to_piece(token)) if 0 <= token < self._size else b""

    def token_id(self, piece: str) -> int | None:
        token = self._processor.piece_to_id(piece)  # a missing piece gives the id of <unk>
        return token if self._processor.id_to_piece(token) == piece else None


def parse_model(proto: bytes) -> Any:
    try:
        model = ModelProto.FromString(proto)
    except DecodeError:
        model = ModelProto()
    if not model.pieces:
        raise ValueError("it is not a SentencePiece model")
    return model


def matches_whole(model: Any, token: int, piece: str) -> bool:
    """Whether it has that piece with that id, and never builds it by merges or splits it."""
    entry = model.pieces[token] if token < len(model.pieces) else None
    return bool(entry and entry.piece == piece.replace(" ", SPACE) and entry.type != Kind.NORMAL)


def model_from_gguf(metadata: Mapping[str, Any]) -> Any:
    unknown = metadata.get("tokenizer.ggml.unknown_token_id", 0)
    pieces = gguf_pieces(metadata)
    # sentencepiece wants exactly one unknown piece; converters write none, or mark padding so too.
    for token, (piece, score, kind) in enumerate(pieces):
        if token == unknown or kind == Kind.UNKNOWN:
            pieces[token] = (piece, score, Kind.UNKNOWN if token == unknown else Kind.UNUSED)
    return bpe_model(pieces, metadata.get("tokenizer.ggml.add_space_prefix", True))


def gguf_pieces(metadata: Mapping[str, Any]) -> list[tuple[str, float, int]]:
    columns = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type"))
    # llama.cpp's converter spells out the spaces in added tokens.
    return [
        (piece.replace(" ", SPACE), float(score), int(kind))
        for piece, score, kind in zip(*columns, strict=True)
    ]


def bpe_model(pieces: Iterable[tuple[str, float, int]], space_prefix: bool) -> Any:
    model = ModelProto()
    add_piece = model.pieces.add
    for piece, score, kind in pieces:
        add_piece(piece=piece, score=score, type=kind)
        if kind == Kind.BYTE:
            model.trainer_spec.byte_fallback = True
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.add_dummy_prefix = bool(space_prefix)
    model.normalizer_spec.remove_extra_whitespaces = False
    return model
