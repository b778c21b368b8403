"""The JSON files of a Hugging Face folder, by the conventions of transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import END_PIECES, with_bans
from gemma_engine.loading.formats.compressed_tensors import check_quantisation
from gemma_engine.loading.formats.defaults import from_generation_config
from gemma_engine.models import FAMILIES, HEARINGS, VISIONS
from gemma_engine.models.common import Family, HfSettings, UnsupportedError
from gemma_engine.types import AudioConfig, Defaults, ModelConfig, TowerConfig

Settings = dict[str, Any]


def read_json(path: Path, *, optional: bool = False) -> Settings:
    if optional and not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} is not a JSON object ({error}). Repair it or download it again.") from error


def read_config(folder: Path) -> ModelConfig:
    family, settings = _settings(folder)
    generation = read_json(folder / "generation_config.json", optional=True)
    return with_bans(family.config_from_hf(settings), generation.get("suppress_tokens") or ())


def is_quantised(folder: Path) -> bool:
    return bool(_settings(folder)[1].get("quantization_config"))


def read_tower_config(folder: Path, decoder: ModelConfig) -> TowerConfig | None:
    settings = read_json(folder / "config.json")
    vision = next((each for each in VISIONS.values() if each.hf_model_type == settings["model_type"]), None)
    if not (vision and settings.get("vision_config")):
        return None
    joined = read_json(folder / "processor_config.json", optional=True).get("image_processor")
    processor = joined or read_json(folder / "preprocessor_config.json", optional=True)
    return vision.config_from_hf(settings, processor, decoder)


def read_audio_config(folder: Path, decoder: ModelConfig) -> AudioConfig | None:
    settings = read_json(folder / "config.json")
    hearing = next((each for each in HEARINGS.values() if each.hf_model_type == settings["model_type"]), None)
    own = settings.get("audio_config")
    return hearing.config_from_hf(own, decoder) if hearing and own else None


def read_defaults(folder: Path, defaults: Defaults) -> Defaults:
    return from_generation_config(defaults, read_json(folder / "generation_config.json", optional=True))


def read_stop_tokens(folder: Path, config: ModelConfig, added: Mapping[int, str]) -> frozenset[int]:
    """An adapter's folder has no config.json."""
    tokens: set[int | None] = {*FAMILIES[config.family].stop_tokens, *_named_ends(folder, added)}
    own = _settings(folder)[1] if (folder / "config.json").exists() else {}
    for settings in (own, read_json(folder / "generation_config.json", optional=True)):
        declared = settings.get("eos_token_id")
        tokens |= set(declared) if isinstance(declared, list) else {declared}
    return frozenset(token for token in tokens if token is not None and 0 <= token < config.vocab_size)


def _settings(folder: Path) -> tuple[Family, HfSettings]:
    outer = read_json(folder / "config.json")
    model_type = outer.get("model_type")
    if not (family := next((each for each in FAMILIES.values() if model_type in each.hf_model_types), None)):
        raise UnsupportedError(f"the architecture {model_type!r}")
    settings = HfSettings({**family.hf_defaults, **outer, **(outer.get("text_config") or {})})
    # Releases of transformers differ in which of the two they heed. A head that is stored is used anyway.
    settings["tie_word_embeddings"] = settings["tie_word_embeddings"] or (
        "text_config" in outer and {**family.hf_defaults, **outer}["tie_word_embeddings"]
    )
    if quantisation := settings.get("quantization_config"):
        check_quantisation(folder, quantisation)
    return family, settings


def _named_ends(folder: Path, added: Mapping[int, str]) -> set[int]:
    """The tokenizer's own end token, and the ends of a turn that are known by name."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    end = settings.get("eos_token")
    pieces = END_PIECES | {end["content"] if isinstance(end, dict) else end}
    return {token for token, piece in added.items() if piece in pieces}
