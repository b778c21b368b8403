"""Models in Hugging Face folders: config.json beside one or more safetensors files."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint
from gemma_engine.loading.formats.hf_config import (
    read_audio_config,
    read_config,
    read_defaults,
    read_stop_tokens,
    read_tower_config,
)
from gemma_engine.loading.formats.hf_weights import read_weights
from gemma_engine.loading.formats.selection import converted, select_tensors
from gemma_engine.loading.formats.tensors import (
    Tensor,
)
from gemma_engine.loading.formats.tower import StoredTower, no_tower, select_tower
from gemma_engine.models import FAMILIES
from gemma_engine.models.common import Family
from gemma_engine.text.loading import added_tokens
from gemma_engine.types import ModelConfig, Sense


def open_hf(folder: Path) -> Checkpoint:
    config = read_config(folder)
    stored, files = read_weights(folder)
    if config.longest_block:
        raise ModelError(
            f"{folder} has bidirectional attention, so it can only embed, but no modules.json says how."
        )
    return replace(hf_checkpoint(folder, config, stored), files=files)


def hf_checkpoint(
    folder: Path, config: ModelConfig, stored: dict[str, Tensor], tokenizer_folder: Path | None = None
) -> Checkpoint:
    family = FAMILIES[config.family]
    tokenizer_folder = tokenizer_folder or folder
    added = added_tokens(tokenizer_folder)
    config = replace(config, tied_head=config.tied_head and _drop_tied_head(stored, family))
    if embedding := stored.get(family.tensor_names["embedding"].hf):
        config = family.with_added_tokens(config, added, embedding.shape[0])
    tensors = converted(select_tensors(folder, config, stored, "hf"), family.hf_conversions)
    return Checkpoint(
        source=str(folder),
        config=config,
        defaults=read_defaults(folder, family.defaults),
        stop_tokens=read_stop_tokens(folder, config, added),
        load_tokenizer=lambda: family.tokenizer_from_folder(tokenizer_folder, config),
        tensors=tensors,
        gain_offset=family.gain_offset,
        open_tower=partial(_open_tower, folder, config),
    )


def _open_tower(folder: Path, decoder: ModelConfig, sense: Sense) -> StoredTower:
    if not (config := (read_audio_config if sense == "audio" else read_tower_config)(folder, decoder)):
        no_tower(sense)
    stored, files = read_weights(folder, sense)
    return select_tower(folder, config, stored, "hf", files) if stored else no_tower(sense)


def _drop_tied_head(stored: dict[str, Tensor], family: Family) -> bool:
    """False if the head has weights of its own, which transformers then uses whatever the config says."""
    embedding, head = (family.tensor_names[role].hf for role in ("embedding", "head"))
    if head in stored:
        if not stored.setdefault(embedding, stored[head]).equals(stored[head]):
            return False
        del stored[head]
    return True
