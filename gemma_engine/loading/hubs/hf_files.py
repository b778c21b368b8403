"""Which files of a Hugging Face repository make its model."""

import re
from collections.abc import Collection

from gemma_engine.loading.formats.decision_model import DECISION_CONFIG, READOUT
from gemma_engine.loading.formats.hf_weights import SHARD_INDEX, SINGLE_FILE
from gemma_engine.loading.formats.peft_config import PEFT_CONFIG, PEFT_WEIGHTS

TOKENIZERS = ("tokenizer.json", "tokenizer.model")
SMALL_FILES = (
    *TOKENIZERS,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    DECISION_CONFIG,
    READOUT,
    SHARD_INDEX,
)


def has_safetensors(names: Collection[str]) -> bool:
    return "config.json" in names and (SINGLE_FILE in names or SHARD_INDEX in names)


def small_files(names: Collection[str]) -> list[str]:
    """With those of sentence-transformers' modules."""
    modules = [name for name in names if re.fullmatch(r"\d+_\w+/(config\.json|model\.safetensors)", name)]
    return [name for name in SMALL_FILES if name in names] + modules


def has_adapter(names: Collection[str]) -> bool:
    return PEFT_CONFIG in names and PEFT_WEIGHTS in names
