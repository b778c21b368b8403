"""Models in GGUF files, by the conventions of llama.cpp and of Ollama."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np

from gemma_engine.errors import ModelError
from gemma_engine.loading.formats.checkpoint import (
    END_PIECES,
    Checkpoint,
    Dense,
    pooled_width,
    stamps,
    with_bans,
)
from gemma_engine.loading.formats.defaults import from_gguf
from gemma_engine.loading.formats.gguf_file import read_gguf
from gemma_engine.loading.formats.gguf_names import choose_drafter, list_folder, published_folder, split_parts
from gemma_engine.loading.formats.gguf_tower import TOWER_PREFIXES, find_gguf_tower
from gemma_engine.loading.formats.ranking_head import take_ranking_head
from gemma_engine.loading.formats.selection import select_tensors
from gemma_engine.loading.formats.tensors import Tensor
from gemma_engine.models import FAMILIES
from gemma_engine.models.common import Family, GgufHeader, UnsupportedError
from gemma_engine.text.encoder_vocabularies import ENCODER_KINDS, gguf_ends, gguf_pairing
from gemma_engine.types import Embedder, ModelConfig

_ROPE_DIVISORS = "rope_freqs.weight"
_DENSE = ("dense_2.weight", "dense_3.weight", "dense.0.weight", "dense.1.weight")  # the last two are Ollama's
_POOLINGS: dict[int, Literal["mean", "first", "last"]] = {1: "mean", 2: "first", 3: "last"}
_RANKING = 4
# Ollama keeps these in the model's own file. The last are layers that guess further ahead.
_OTHER_PARTS = (*TOWER_PREFIXES, "model.vision_tower.", "mtp.")


def open_gguf(path: Path) -> Checkpoint:
    paths = [path.with_name(name) for name in split_parts(path.name)]
    files = stamps(paths)
    metadata, stored = read_gguf(paths)
    if metadata.get("general.type") == "adapter":
        raise ModelError(f"{path} is an adapter. Give its base as --model, and this as --adapter NAME={path}")
    if metadata["general.architecture"] == "clip":
        raise ModelError(f"{path} is a vision tower. Give its decoder as --model, and this as --mmproj.")
    if not (family := FAMILIES.get(metadata["general.architecture"])):
        raise UnsupportedError(f"the architecture {metadata['general.architecture']!r}")
    senses = {name: stored.pop(name) for name in list(stored) if name.startswith(_OTHER_PARTS)}
    divisors = stored.pop(_ROPE_DIVISORS, None)
    settings = {key.removeprefix(f"{family.name}."): value for key, value in metadata.items()}
    guessing = settings.get("nextn_predict_layers", 0)  # the last few layers only guess further ahead
    if 0 < guessing < settings["block_count"]:  # which in a drafter is the work of them all
        settings["block_count"] -= guessing
        unread = tuple(f"blk.{settings['block_count'] + index}." for index in range(guessing))
        stored = {name: tensor for name, tensor in stored.items() if not name.startswith(unread)}
    pooling = _POOLINGS.get(settings.get("pooling_type", 0))
    dense = tuple(Dense(stored.pop(name)) for name in _DENSE if pooling and name in stored)
    # A model that pools its last token is causal, whatever its family's usual embedder is.
    is_causal = pooling == "last" or (settings.get("attention.causal") and not dense)
    if pooling and family.gguf_embedder and not is_causal:
        family = FAMILIES[family.gguf_embedder]
    if settings.get("pooling_type") == _RANKING and not family.ranking_head:
        stored.pop("cls.output.weight", None)  # a copy of the head's rows for "yes" and "no"
    header = GgufHeader(
        settings=settings,
        embedding_rows=stored[family.tensor_names["embedding"].gguf].shape[0],
        has_head=family.tensor_names["head"].gguf in stored,
        rope_divisors=divisors.read_vector() if divisors else None,
        tensors=stored.keys(),
    )
    config = family.config_from_gguf(header)
    pieces, kinds = (metadata.get(f"tokenizer.ggml.{key}", ()) for key in ("tokens", "token_type"))
    spare = range(config.vocab_size, min(len(pieces), len(kinds)))
    added = {token: pieces[token] for token in spare if kinds[token] != gguf.TokenType.UNUSED}
    config = family.with_added_tokens(config, added, header.embedding_rows)
    config = with_bans(config, metadata.get("tokenizer.ggml.suppress_tokens", ()))
    embedder = None
    if any(f"{names.gguf}.weight" in stored for names in family.ranking_head):
        dense = take_ranking_head(path, config, stored, "gguf")
        embedder = Embedder("first", 1, end_token=_end_token(metadata), pairing=gguf_pairing(metadata))
    elif pooling:
        dimensions = pooled_width(config.width, dense)
        embedder = Embedder(pooling, dimensions, family.embedding_prompts, end_token=_end_token(metadata))
    elif config.encoder:
        raise ModelError(f"{path} can only embed, but names no pooling. Convert it with its modules.json.")
    tensors = {
        role: {layer: in_halves(tensor, config, role, layer) for layer, tensor in by_layer.items()}
        for role, by_layer in select_tensors(path, config, stored, "gguf").items()
    }
    if config.longest_block and not (dense or config.encoder):
        raise ModelError(
            f"{path} lacks {family.title}'s dense layers, so its vectors would not be the model's. "
            "Use a file that was converted with --sentence-transformers-dense-modules."
        )
    return Checkpoint(
        source=str(path),
        config=config,
        defaults=from_gguf(family.defaults, metadata),
        stop_tokens=_stop_tokens(metadata, family, config.vocab_size),
        load_tokenizer=lambda: family.tokenizer_from_gguf(metadata, config),
        tensors=tensors,
        files=files,
        embedder=embedder,
        dense=dense,
        open_tower=partial(find_gguf_tower, path, settings, senses, config),
        find_drafter=partial(_find_drafter, path),
    )


def _end_token(metadata: dict[str, Any]) -> int | None:
    """What an embedding model expects after a text."""
    if metadata.get("tokenizer.ggml.model") in ENCODER_KINDS:
        return gguf_ends(metadata)[1]
    return metadata["tokenizer.ggml.eos_token_id"] if metadata.get("tokenizer.ggml.add_eos_token") else None


def _find_drafter(model: Path) -> Path | None:
    folder = published_folder(model)
    name = choose_drafter(list_folder(folder), model.name)
    return folder / name if name else None


def in_halves(tensor: Tensor, config: ModelConfig, role: str, layer: int) -> Tensor:
    """Undo the converter's shuffle of each head's rows, if it made RoPE's partners neighbours."""
    if role not in ("query", "key") or not FAMILIES[config.family].gguf_pairs_rope_rows:
        return tensor
    head_dim = config.layers[layer].head_dim

    def read(rows: slice) -> np.ndarray:
        start = rows.start // head_dim * head_dim
        stop = -(-rows.stop // head_dim) * head_dim
        heads = tensor.open()(slice(start, stop))
        halves = heads.reshape(-1, head_dim // 2, 2, heads.shape[1]).swapaxes(1, 2).reshape(heads.shape)
        return halves[rows.start - start : rows.stop - start]

    return replace(tensor, open=lambda: read)


def _stop_tokens(metadata: dict[str, Any], family: Family, vocab_size: int) -> frozenset[int]:
    tokens = {metadata.get(f"tokenizer.ggml.{end}_token_id", -1) for end in ("eos", "eot", "eom")}
    tokens.update(map(int, metadata.get("tokenizer.ggml.eos_token_ids", ())))
    pieces = metadata.get("tokenizer.ggml.tokens", ())
    tokens |= family.stop_tokens or {token for token, piece in enumerate(pieces) if piece in END_PIECES}
    return frozenset(token for token in tokens if 0 <= token < vocab_size)
