"""Tokenizers from the places where models keep them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gemma_engine.errors import ModelError
from gemma_engine.text.chat import JinjaFormat
from gemma_engine.text.json_vocabulary import LLAMA3_NAMES, JsonVocabulary, json_from_gguf
from gemma_engine.text.sentencepiece_vocabulary import (
    SentencePieceVocabulary,
    model_from_gguf,
    parse_model,
)
from gemma_engine.text.tokenizer import Tokenizer
from gemma_engine.text.vocabulary import Vocabulary

# The tokens that a template may name, and what a GGUF calls them.
NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}


def tokenizer_files(folder: Path) -> tuple[Path, Path]:
    """Its tokenizer.model and tokenizer.json, of which at least one exists."""
    files = folder / "tokenizer.model", folder / "tokenizer.json"
    if not any(file.is_file() for file in files):
        raise ModelError(
            f"{folder} has no tokenizer: copy the model's tokenizer.model or tokenizer.json there"
        )
    return files


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    """The tokenizer of a Hugging Face folder, with its own chat template."""
    model_file, json_file = tokenizer_files(folder)
    with reading(f"the tokenizer in {folder}"):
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
    with reading("the GGUF file's tokenizer"):
        kind, pieces = metadata["tokenizer.ggml.model"], metadata["tokenizer.ggml.tokens"]
        named = {
            name: pieces[token]
            for name, key in NAMED_TOKENS.items()
            if (token := metadata.get(f"tokenizer.ggml.{key}_token_id", -1)) in range(len(pieces))
        }
        vocabulary: Vocabulary
        if kind == "llama":
            vocabulary = SentencePieceVocabulary(model_from_gguf(metadata), set(named.values()))
        elif kind == "gpt2":
            vocabulary = JsonVocabulary(json_from_gguf(metadata), named.values())
        else:
            raise ValueError(f"its kind is {kind!r}, not 'llama' or 'gpt2'")
        usually_adds_bos = kind == "llama" or metadata["tokenizer.ggml.pre"] in LLAMA3_NAMES
        adds_bos = metadata.get("tokenizer.ggml.add_bos_token", usually_adds_bos)
        bos_token = int(metadata["tokenizer.ggml.bos_token_id"]) if adds_bos else None
        template = metadata.get("tokenizer.chat_template")
        return Tokenizer(vocabulary, bos_token, JinjaFormat(template, named) if template else None)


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
def reading(what: str) -> Iterator[None]:
    """Turns whatever is wrong with a tokenizer's files into one message."""
    try:
        yield
    except (KeyError, OSError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(
            f"cannot use {what}: {cause}. Download the model again, or use it in another format"
        ) from error
