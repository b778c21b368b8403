"""Tokenizers from the places where models keep them."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gemma_engine.errors import ModelError
from gemma_engine.text.encoder_vocabularies import ENCODER_KINDS, gguf_ends
from gemma_engine.text.json_vocabulary import LLAMA3_NAMES, JsonVocabulary, json_from_gguf
from gemma_engine.text.markup import Markup
from gemma_engine.text.sentencepiece_vocabulary import (
    SentencePieceVocabulary,
    matches_whole,
    model_from_gguf,
    parse_model,
)
from gemma_engine.text.template import JinjaFormat
from gemma_engine.text.tokenizer import Tokenizer
from gemma_engine.text.vocabulary import Vocabulary
from gemma_engine.types import Pairing

# The tokens that a template may name, and what a GGUF calls them.
NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}


def tokenizer_files(folder: Path) -> tuple[Path, Path]:
    """Where its tokenizer.model and tokenizer.json would be. Google adds the family's name to the first."""
    plain = folder / "tokenizer.model"
    model_file = plain if plain.is_file() else min(folder.glob("tokenizer*.model"), default=plain)
    return model_file, folder / "tokenizer.json"


def added_tokens(folder: Path) -> dict[int, str]:
    """By id, from all three places in which transformers has kept them."""
    with reading(f"the tokenizer in {folder}"):
        oldest = _read_json(folder / "added_tokens.json")
        older = _folder_settings(folder)
        newest = _read_json(folder / "tokenizer.json").get("added_tokens", [])
        return (
            {token: piece for piece, token in oldest.items()}
            | {int(token): each["content"] for token, each in older.get("added_tokens_decoder", {}).items()}
            | {each["id"]: each["content"] for each in newest}
        )


def trailing_token(folder: Path) -> int | None:
    """What the tokenizer puts after every text. No prompt gets that, but an embedding model expects it."""
    with reading(f"the tokenizer in {folder}"):
        if steps := _post_processors(folder):
            return next((ids[-1] for step in steps if (ids := _ids_after_text(step))), None)
        settings = _folder_settings(folder)
        if not settings.get("add_eos_token"):
            return None
        by_piece = {piece: token for token, piece in added_tokens(folder).items()}
        return by_piece[_spelling(settings["eos_token"])]


def folder_pairing(folder: Path) -> Pairing:
    with reading(f"the tokenizer in {folder}"):
        for step in _post_processors(folder):
            if "sep" in step:
                is_bert = step["type"] == "BertProcessing"  # or else RoBERTa's
                return Pairing((step["sep"][1],) * (1 if is_bert else 2), has_types=is_bert)
            if "pair" in step:
                first, second = (index for index, part in enumerate(step["pair"]) if "Sequence" in part)
                separator = _special_ids(step, step["pair"][first + 1 : second])
                return Pairing(separator, has_types=bool(step["pair"][second]["Sequence"]["type_id"]))
        raise ValueError("no tokenizer.json says how it joins a query and a document")


def _post_processors(folder: Path) -> list[dict[str, Any]]:
    processor = _read_json(folder / "tokenizer.json").get("post_processor")
    return processor.get("processors", [processor]) if processor else []


def _ids_after_text(step: Mapping[str, Any]) -> tuple[int, ...]:
    return (step["sep"][1],) if "sep" in step else _special_ids(step, step.get("single", [])[-1:])


def _special_ids(step: Mapping[str, Any], parts: list[dict[str, Any]]) -> tuple[int, ...]:
    names = (part["SpecialToken"]["id"] for part in parts if "SpecialToken" in part)
    return tuple(token for name in names for token in step["special_tokens"][name]["ids"])


def folder_vocabulary(folder: Path, markers: Collection[str], vocab_size: int | None = None) -> Vocabulary:
    """With `vocab_size`, tokenizer.model is preferred if it has all those tokens: it takes less memory."""
    model_file, json_file = tokenizer_files(folder)
    if model_file.is_file() and (vocab_size or not json_file.is_file()):
        model = parse_model(model_file.read_bytes())
        added = added_tokens(folder)
        lacking = [
            piece
            for token, piece in added.items()
            if token < (vocab_size or math.inf) and not matches_whole(model, token, piece)
        ]
        if not lacking:
            return SentencePieceVocabulary(model, set(markers))
        if not json_file.is_file():
            raise ModelError(
                f"{model_file} lacks the added token {lacking[0]!r}. Copy the model's tokenizer.json there, "
                "or make one by loading and saving the tokenizer with transformers."
            )
    if json_file.is_file():
        return JsonVocabulary(json_file.read_text("utf-8"), markers)
    raise ModelError(f"{folder} has no tokenizer: copy the model's tokenizer.model or tokenizer.json there")


def tokenizer_from_folder(folder: Path, markup: Markup) -> Tokenizer:
    """The tokenizer of a Hugging Face folder, with its own chat template."""
    with reading(f"the tokenizer in {folder}"):
        settings = _folder_settings(folder)
        named = _named_in_folder(settings)
        vocabulary = folder_vocabulary(folder, [*named.values(), *markup.markers])
        if isinstance(vocabulary, JsonVocabulary):
            bos_token = vocabulary.leading_token()
        else:
            adds_bos = settings.get("add_bos_token", True)
            bos_token = vocabulary.token_id(named.get("bos_token", "<s>")) if adds_bos else None
        return Tokenizer(vocabulary, bos_token, folder_template(folder), markup)


def tokenizer_from_gguf(metadata: Mapping[str, Any], markup: Markup) -> Tokenizer:
    """The tokenizer that a GGUF file's keys describe."""
    with reading("the GGUF file's tokenizer"):
        kind = metadata["tokenizer.ggml.model"]
        markers = [*_named_in_gguf(metadata).values(), *markup.markers]
        vocabulary: Vocabulary
        if kind == "llama":
            vocabulary = SentencePieceVocabulary(model_from_gguf(metadata), set(markers))
        elif kind == "gpt2":
            vocabulary = JsonVocabulary(json_from_gguf(metadata), markers)
        elif kind in ENCODER_KINDS:
            return Tokenizer(JsonVocabulary(ENCODER_KINDS[kind](metadata)), gguf_ends(metadata)[0], None)
        else:
            raise ValueError(f"its kind is {kind!r}, not 'llama', 'gpt2', 'bert' or 't5'")
        usually_adds_bos = kind == "llama" or metadata["tokenizer.ggml.pre"] in LLAMA3_NAMES
        adds_bos = metadata.get("tokenizer.ggml.add_bos_token", usually_adds_bos)
        bos_token = int(metadata["tokenizer.ggml.bos_token_id"]) if adds_bos else None
        return Tokenizer(vocabulary, bos_token, gguf_template(metadata), markup)


def folder_template(folder: Path) -> JinjaFormat | None:
    """From the newest of the three places in which transformers has kept it."""
    settings = _folder_settings(folder)
    file = folder / "chat_template.jinja"
    older = settings.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template")
    template = file.read_text("utf-8-sig") if file.is_file() else older
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return JinjaFormat(template, _named_in_folder(settings)) if template else None


def gguf_template(metadata: Mapping[str, Any]) -> JinjaFormat | None:
    template = metadata.get("tokenizer.chat_template")
    return JinjaFormat(template, _named_in_gguf(metadata)) if template else None


def _folder_settings(folder: Path) -> dict[str, Any]:
    return _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")


def _named_in_folder(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: _spelling(settings[name]) for name in NAMED_TOKENS if settings.get(name)}


def _named_in_gguf(metadata: Mapping[str, Any]) -> dict[str, str]:
    pieces = metadata["tokenizer.ggml.tokens"]
    return {
        name: pieces[token]
        for name, key in NAMED_TOKENS.items()
        if (token := metadata.get(f"tokenizer.ggml.{key}_token_id", -1)) in range(len(pieces))
    }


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
