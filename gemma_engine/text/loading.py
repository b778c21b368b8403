"""Tokenizers from the places where models keep them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gemma_engine.errors import ModelError
from gemma_engine.text.byte_vocabulary import ByteVocabulary
from gemma_engine.text.chat import GemmaFormat, JinjaFormat
from gemma_engine.text.json_vocabulary import LLAMA3_NAMES, JsonVocabulary, json_from_gguf
from gemma_engine.text.sentencepiece_vocabulary import (
    SentencePieceVocabulary,
    gemma_model_from_gguf,
    llama_model_from_gguf,
    parse_model,
)
from gemma_engine.text.tokenizer import Tokenizer
from gemma_engine.text.vocabulary import Vocabulary

GEMMA_CHAT_MARKERS = ("<bos>", "<start_of_turn>", "<end_of_turn>")
GEMMA_MARKERS = (*GEMMA_CHAT_MARKERS, "<pad>", "<eos>", "<start_of_image>", "<end_of_image>")
# The tokens that a template may name, and what a GGUF calls them.
NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}


def byte_tokenizer() -> Tokenizer:
    """Gemma's special tokens and chat format over single bytes, with all ids below 512."""
    return _gemma(ByteVocabulary())


def tokenizer_from_folder(folder: Path, family: str) -> Tokenizer:
    """The tokenizer of a Hugging Face folder, or of one that holds only a tokenizer.model."""
    model_file, json_file = folder / "tokenizer.model", folder / "tokenizer.json"
    if not (model_file.is_file() or json_file.is_file()):
        raise ModelError(
            f"{folder} has no tokenizer: copy the model's tokenizer.model or tokenizer.json there"
        )
    with _reading(f"the tokenizer in {folder}"):
        if family == "gemma3":
            if model_file.is_file():
                return _gemma(SentencePieceVocabulary(parse_model(model_file.read_bytes()), GEMMA_MARKERS))
            return _gemma(JsonVocabulary(json_file.read_text("utf-8"), GEMMA_MARKERS))

        settings = _read_json(folder / "special_tokens_map.json") | _read_json(
            folder / "tokenizer_config.json"
        )
        named = {name: _spelling(settings[name]) for name in NAMED_TOKENS if settings.get(name)}
        vocabulary: Vocabulary
        if json_file.is_file():
            vocabulary = JsonVocabulary(json_file.read_text("utf-8"), named.values())
            bos_token = vocabulary.leading_token()
        else:
            vocabulary = SentencePieceVocabulary(parse_model(model_file.read_bytes()), set(named.values()))
            adds_bos = settings.get("add_bos_token", True)
            bos_token = vocabulary.token_id(named.get("bos_token", "<s>")) if adds_bos else None
        template = _folder_template(folder, settings)
        return Tokenizer(vocabulary, bos_token, JinjaFormat(template, named) if template else None)


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer that a GGUF file's keys describe."""
    with _reading("the GGUF file's tokenizer"):
        if metadata.get("general.architecture") == "gemma3":
            return _gemma(SentencePieceVocabulary(gemma_model_from_gguf(metadata), GEMMA_MARKERS))

        kind, pieces = metadata["tokenizer.ggml.model"], metadata["tokenizer.ggml.tokens"]
        named = {
            name: pieces[token]
            for name, key in NAMED_TOKENS.items()
            if (token := metadata.get(f"tokenizer.ggml.{key}_token_id", -1)) in range(len(pieces))
        }
        vocabulary: Vocabulary
        if kind == "llama":
            vocabulary = SentencePieceVocabulary(llama_model_from_gguf(metadata), set(named.values()))
        elif kind == "gpt2":
            vocabulary = JsonVocabulary(json_from_gguf(metadata), named.values())
        else:
            raise ValueError(f"its kind is {kind!r}, not 'llama' or 'gpt2'")
        usually_adds_bos = kind == "llama" or metadata["tokenizer.ggml.pre"] in LLAMA3_NAMES
        adds_bos = metadata.get("tokenizer.ggml.add_bos_token", usually_adds_bos)
        bos_token = int(metadata["tokenizer.ggml.bos_token_id"]) if adds_bos else None
        template = metadata.get("tokenizer.chat_template")
        return Tokenizer(vocabulary, bos_token, JinjaFormat(template, named) if template else None)


def _gemma(vocabulary: Vocabulary) -> Tokenizer:
    for marker in GEMMA_CHAT_MARKERS:
        if marker not in vocabulary.specials:
            raise ValueError(f"it has no {marker}, so it is not Gemma's")
    return Tokenizer(vocabulary, vocabulary.specials["<bos>"], GemmaFormat())


def _folder_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    file = folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.is_file() else settings.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


def _read_json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _spelling(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, OSError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(
            f"cannot use {what}: {cause}. Download the model again, or use it in another format"
        ) from error
