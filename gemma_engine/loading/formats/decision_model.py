"""Models laid out as the d3 family is: a backbone, a head for the options' codes, and no replies."""

import json
from dataclasses import replace
from pathlib import Path

from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.hf_config import read_config, read_json
from gemma_engine.loading.formats.hf_model import hf_checkpoint
from gemma_engine.loading.formats.hf_weights import read_weights
from gemma_engine.models import FAMILIES
from gemma_engine.models.common import Family
from gemma_engine.text import Tokenizer
from gemma_engine.text.json_vocabulary import PRE_TOKENIZERS, JsonVocabulary
from gemma_engine.text.loading import folder_template, reading
from gemma_engine.types import WHOLE_PROMPT

DECISION_CONFIG = "decision_config.json"
READOUT = "readout.safetensors"
TWO_WAY = "noncausal_full_attention"
# In tokens, where the model names no limit. A prompt that is one step has all its rows in memory.
LONGEST_PASS = 8192


def is_decision_model(folder: Path) -> bool:
    """Beside any other backbone, those files are only for --decision-head."""
    return (folder / DECISION_CONFIG).exists() and read_config(folder).is_recurrent


def open_decision_model(folder: Path) -> Checkpoint:
    config = replace(read_config(folder), tied_head=True)
    settings = read_json(folder / DECISION_CONFIG)
    if settings["attention_mode"] == TWO_WAY:
        layers = tuple(
            spec if spec.recurrence else replace(spec, ahead=WHOLE_PROMPT) for spec in config.layers
        )
        config = replace(
            config, layers=layers, context=min(config.context, settings["max_length"] or LONGEST_PASS)
        )
    stored, files = read_weights(folder)
    checkpoint = hf_checkpoint(folder, config, stored)
    family = FAMILIES[config.family]
    return replace(
        checkpoint, files=files, decision_head=str(folder), load_tokenizer=lambda: _tokenizer(folder, family)
    )


def _tokenizer(folder: Path, family: Family) -> Tokenizer:
    """They were trained on text that was split as Qwen2 does, whatever their own file says."""
    with reading(f"the tokenizer in {folder}"):
        splitting = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS["qwen2"]}}
        source = json.dumps(read_json(folder / "tokenizer.json") | splitting)
        return Tokenizer(
            JsonVocabulary(source, family.markup.markers), None, folder_template(folder), family.markup
        )
