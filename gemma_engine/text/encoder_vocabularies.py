"""The tokenizer.json that a GGUF of BERT or XLM-RoBERTa was converted from."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from gemma_engine.text.json_vocabulary import GGUF_CONTROL, GGUF_UNKNOWN, added_from_gguf
from gemma_engine.text.vocabulary import SPACE
from gemma_engine.types import Pairing

Metadata = Mapping[str, Any]


def gguf_ends(metadata: Metadata) -> tuple[int, int]:
    """The tokens before and after a text. Converters have given them several names, one of them misspelt."""

    def token(*names: str) -> int:
        keys = [f"tokenizer.ggml.{name}_token_id" for name in names]
        return int(metadata[next((key for key in keys if key in metadata), keys[0])])

    return token("cls", "bos"), token("seperator", "eos")


def gguf_pairing(metadata: Metadata) -> Pairing:
    _, end = gguf_ends(metadata)
    is_bert = metadata["tokenizer.ggml.model"] == "bert"
    return Pairing((end,) * (1 if is_bert else 2), has_types=is_bert)


def _word_pieces(metadata: Metadata) -> str:
    """The converter marks the pieces that start a word, where WordPiece marks those that do not."""
    added = added_from_gguf(metadata, (GGUF_CONTROL,))
    specials = {each["content"] for each in added}
    pieces = [
        piece.removeprefix(SPACE) if piece.startswith(SPACE) or piece in specials else f"##{piece}"
        for piece in metadata["tokenizer.ggml.tokens"]
    ]
    is_uncased = "A" not in pieces  # for older files, which do not say
    normaliser = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "lowercase": bool(metadata.get("tokenizer.ggml.normalizer.lowercase", is_uncased)),
        "strip_accents": metadata.get("tokenizer.ggml.normalizer.strip_accents"),
    }
    model = {
        "type": "WordPiece",
        "vocab": {piece: token for token, piece in enumerate(pieces)},
        "unk_token": pieces[metadata["tokenizer.ggml.unknown_token_id"]],
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    return _json(added, normaliser, {"type": "BertPreTokenizer"}, model, decoder)


def _unigrams(metadata: Metadata) -> str:
    added = added_from_gguf(metadata, (GGUF_CONTROL, GGUF_UNKNOWN))
    scores = metadata["tokenizer.ggml.scores"].tolist()
    model = {
        "type": "Unigram",
        "vocab": list(zip(metadata["tokenizer.ggml.tokens"], scores, strict=True)),
        "unk_id": metadata["tokenizer.ggml.token_type"].tolist().index(GGUF_UNKNOWN),
    }
    normaliser = None
    if (table := metadata.get("tokenizer.ggml.precompiled_charsmap")) is not None:
        normaliser = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}
    spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always", "split": True}
    splitting = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]}
    return _json(added, normaliser, splitting, model, spaces)


def _json(*parts: object) -> str:
    names = "added_tokens", "normalizer", "pre_tokenizer", "model", "decoder"
    return json.dumps({"version": "1.0", **dict(zip(names, parts, strict=True))})


ENCODER_KINDS = {"bert": _word_pieces, "t5": _unigrams}  # by `tokenizer.ggml.model`
