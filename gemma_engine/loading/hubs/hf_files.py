"""Which files of a Hugging Face repository make its model."""

import re
from collections.abc import Collection

from gemma_engine.loading.formats.decision_model import DECISION_CONFIG, READOUT
from gemma_engine.loading.formats.gguf_file import gguf_models, split_parts
from gemma_engine.loading.formats.hf_model import SHARD_INDEX, SINGLE_FILE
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
PREFERRED_QUANTS = ("Q8_0", "Q4_0", "BF16", "F16", "Q4_K_M")  # those that load exactly come first


def has_safetensors(names: Collection[str]) -> bool:
    return "config.json" in names and (SINGLE_FILE in names or SHARD_INDEX in names)


def module_files(names: Collection[str]) -> list[str]:
    """Those of sentence-transformers' modules."""
    return [name for name in names if re.fullmatch(r"\d+_\w+/(config\.json|model\.safetensors)", name)]


def has_adapter(names: Collection[str]) -> bool:
    return PEFT_CONFIG in names and PEFT_WEIGHTS in names


def choose_gguf(names: Collection[str], choice: str | None) -> str | None:
    """`choice` is a file or a quantisation."""
    models = gguf_models(list(names))
    if choice and choice.endswith(".gguf"):
        first = split_parts(choice)[0]
        return first if first in names else None
    for quant in [choice] if choice else PREFERRED_QUANTS:
        pattern = re.compile(rf"(^|[-._/]){re.escape(quant)}[-.]", re.IGNORECASE)
        if matches := [model for model in models if pattern.search(model)]:
            return matches[0] if len(matches) == 1 else None
    return models[0] if len(models) == 1 and not choice else None
