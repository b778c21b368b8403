"""Adapters in PEFT's folders: updates of the layers, and perhaps whole tensors, tokens and a template."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import Checkpoint, stamps
from gemma_engine.loading.formats.hf_config import read_config, read_defaults, read_stop_tokens
from gemma_engine.loading.formats.hf_model import hf_checkpoint
from gemma_engine.loading.formats.hf_weights import read_safetensors, read_weights
from gemma_engine.loading.formats.lora import Lora
from gemma_engine.loading.formats.lora_selection import select_loras
from gemma_engine.loading.formats.peft_config import PEFT_CONFIG, PEFT_WEIGHTS, read_peft_config
from gemma_engine.loading.formats.tensors import Tensor, computed_tensor
from gemma_engine.models import FAMILIES
from gemma_engine.text import Tokenizer
from gemma_engine.text.loading import added_tokens, folder_template, reading, tokenizer_files
from gemma_engine.text.vocabulary import SPACE
from gemma_engine.types import SENSES, Sense

_PART = re.compile(
    r"(?P<module>.+?)\.(?:token_adapter\.)?"
    r"(?P<kind>lora_(?:embedding_)?[AB]|base_layer|original_module|modules_to_save|trainable_tokens_delta)"
    r"(?P<leaf>\.\w+)?"
)


@dataclass
class _Changes:
    """Each by the name of the tensor that it changes, in the order in which they apply."""

    frozen: dict[str, Tensor] = field(default_factory=dict)  # the base's own, saved again, perhaps resized
    trained: dict[str, Tensor] = field(default_factory=dict)
    rows: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)
    loras: dict[str, Lora] = field(default_factory=dict)


def open_peft_adapter(folder: Path, base: Checkpoint) -> Checkpoint:
    """One that shares all of its base's weights and tokens. The base may be in any format."""
    changes = _read_changes(folder)
    family = FAMILIES[base.config.family]
    tables = [name for name in changes.loras if _is_table(name)]
    own = [*changes.trained, *changes.rows, *tables, *changes.frozen, *_new_tokens(folder, base)]
    if own:
        raise ModelError(
            f"{folder} has its own {own[0]}, so it cannot share a model with others. "
            f"Serve it as a model of its own: --model {folder}"
        )

    def load_tokenizer() -> Tokenizer:
        with reading(f"the chat template in {folder}"):
            template = folder_template(folder)
        return base.tokenizer.with_format(family.chat_format(template)) if template else base.tokenizer

    return _with_updates(replace(base, load_tokenizer=load_tokenizer), folder, changes.loras)


def open_peft_model(folder: Path, base_folder: Path) -> Checkpoint:
    """One that is served alone, and so may change anything."""
    changes = _read_changes(folder)
    config = read_config(base_folder)
    stored, files = read_weights(base_folder)
    family = FAMILIES[config.family]
    embedding, head = (family.tensor_names[role].hf for role in ("embedding", "head"))
    rows = stored[embedding].shape[0]
    is_tied = config.tied_head and head not in stored

    stored |= changes.frozen
    if is_tied:  # training a copy of either, or an update of it, leaves the other as it was
        stored.setdefault(head, stored[embedding])
        if embedding in changes.rows:
            changes.rows.setdefault(head, changes.rows[embedding])
    stored |= changes.trained
    for name, (tokens, values) in changes.rows.items():
        stored[name] = _with_rows(stored[name], tokens, values)
    for name in list(filter(_is_table, changes.loras)):
        changes.loras[name].check_fit(stored[name].shape, str(base_folder))
        stored[name] = changes.loras.pop(name).added_to(stored[name])
    if stored[embedding].shape[0] != rows:
        config = replace(config, vocab_size=family.vocab_size(stored[embedding].shape[0]))

    has_tokenizer = any(file.is_file() for file in tokenizer_files(folder))
    base = hf_checkpoint(base_folder, config, stored, folder if has_tokenizer else None)
    return _with_updates(replace(base, files=files), folder, changes.loras)


def _with_updates(base: Checkpoint, folder: Path, loras: dict[str, Lora]) -> Checkpoint:
    return replace(
        base,
        source=str(folder),
        defaults=read_defaults(folder, base.defaults),
        stop_tokens=base.stop_tokens | read_stop_tokens(folder, base.config, added_tokens(folder)),
        files={**base.files, **stamps([folder / PEFT_WEIGHTS, folder / PEFT_CONFIG])},
        loras=select_loras(folder, base, loras, "hf"),
        changed_towers=tuple(sense for sense in SENSES if _changes_tower(folder, sense)),
    )


def _changes_tower(folder: Path, sense: Sense) -> bool:
    """Training on text alone leaves updates in the tower too, but those are still zero."""
    stored = read_safetensors([folder / PEFT_WEIGHTS], sense)
    return any("lora_A" not in name and tensor.read().any() for name, tensor in stored.items())


def _read_changes(folder: Path) -> _Changes:
    config = read_peft_config(folder)
    changes = _Changes()
    if not (folder / PEFT_WEIGHTS).exists():
        raise ModelError(f"{folder} has no {PEFT_WEIGHTS}. Download it, or save the adapter as safetensors.")
    if not (stored := read_safetensors([folder / PEFT_WEIGHTS])):
        raise ModelError(f"{folder} changes nothing in the text model. Check its target_modules.")
    for name, tensor in stored.items():
        if not (part := _PART.fullmatch(name)):
            changes.trained[name] = tensor
            continue
        kind = part["kind"]
        changed = part["module"] + (part["leaf"] or ".weight")
        module = tensor.name.removeprefix("base_model.model.").rpartition(f".{kind}")[0]
        if kind == "modules_to_save":
            changes.trained[changed] = tensor
        elif kind == "trainable_tokens_delta":
            changes.rows[changed] = config.trained_tokens(module.removesuffix(".token_adapter")), tensor
        elif kind.startswith("lora"):
            a, b = (stored[name.replace(kind, kind[:-1] + half)] for half in "AB")
            down, up = (b.transposed(), a.transposed()) if "embedding" in kind else (a, b)
            changes.loras[changed] = Lora(down, up, config.scale(module, down.shape[0]))
        else:
            changes.frozen[changed] = tensor
    return changes


def _is_table(name: str) -> bool:
    return name.startswith(("embed_tokens", "lm_head"))


def _with_rows(table: Tensor, tokens: list[int], values: Tensor) -> Tensor:
    are_in_table = all(0 <= each < table.shape[0] for each in tokens)
    if values.shape != (len(tokens), table.shape[1]) or not are_in_table:
        raise ValueError(f"{values.name} and trainable_token_indices do not fit a table of {table.shape}")
    places = np.array(tokens)
    trained = values.read()

    def read(rows: slice) -> np.ndarray:
        result = table.read(rows)
        inside = (rows.start <= places) & (places < rows.stop)
        result[places[inside] - rows.start] = trained[inside]
        return result

    return computed_tensor(table.name, table.shape, read)


def _new_tokens(folder: Path, base: Checkpoint) -> list[str]:
    if not base.tensors:  # a random model stands in for one whose tokens it has not
        return []
    added = added_tokens(folder)
    rows = base.tensors["embedding"][0].shape[0]
    size = FAMILIES[base.config.family].with_added_tokens(base.config, added, rows).vocab_size
    return [
        f"token {piece!r}"
        for token, piece in added.items()
        if token < size
        and base.tokenizer.token_bytes(token).decode(errors="replace")
        not in (piece, piece.replace(SPACE, " "))
    ]
