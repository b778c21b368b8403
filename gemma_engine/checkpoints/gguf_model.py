"""Models in GGUF files, by llama.cpp's conventions."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gemma_engine import variants
from gemma_engine.checkpoints.checkpoint import END_PIECES, Checkpoint, select_tensors, stamps, unsupported
from gemma_engine.checkpoints.gguf_file import read_gguf, split_parts
from gemma_engine.checkpoints.tensors import Tensor
from gemma_engine.spec import ModelConfig, Rope, Sampling
from gemma_engine.text import tokenizer_from_gguf

_NAMES = {
    "embedding": "token_embd.weight",
    "head": "output.weight",
    "final_norm": "output_norm.weight",
    "query": "blk.{}.attn_q.weight",
    "key": "blk.{}.attn_k.weight",
    "value": "blk.{}.attn_v.weight",
    "attention_out": "blk.{}.attn_output.weight",
    "gate": "blk.{}.ffn_gate.weight",
    "up": "blk.{}.ffn_up.weight",
    "down": "blk.{}.ffn_down.weight",
    "attention_norm": "blk.{}.attn_norm.weight",
    "post_attention_norm": "blk.{}.post_attention_norm.weight",
    "ffn_norm": "blk.{}.ffn_norm.weight",
    "post_ffn_norm": "blk.{}.post_ffw_norm.weight",
    "query_norm": "blk.{}.attn_q_norm.weight",
    "key_norm": "blk.{}.attn_k_norm.weight",
}
_ROPE_DIVISORS = "rope_freqs.weight"


def open_gguf(path: Path) -> Checkpoint:
    paths = [path.with_name(name) for name in split_parts(path.name)]
    files = stamps(paths)
    metadata, stored = read_gguf(paths)
    config = _config(path, metadata, stored)
    stored.pop(_ROPE_DIVISORS, None)
    tensors = select_tensors(path, config, stored, _NAMES)
    if config.family == "llama":
        for role in ("query", "key"):
            tensors[role] = [_pair_halves(tensor, config.head_dim) for tensor in tensors[role]]
    return Checkpoint(
        source=str(path),
        config=config,
        sampling=_sampling(metadata, config),
        stop_tokens=_stop_tokens(metadata, config),
        load_tokenizer=lambda: tokenizer_from_gguf(metadata),
        tensors=tensors,
        files=files,
    )


def _config(path: Path, metadata: dict[str, Any], stored: dict[str, Tensor]) -> ModelConfig:
    family = metadata["general.architecture"]
    if family not in ("gemma3", "llama", "qwen3"):
        raise unsupported(path, f"the architecture {family!r}")
    settings = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    layers, width = settings["block_count"], settings["embedding_length"]
    if layers > len(stored):
        raise ValueError(f"it claims {layers} layers but holds {len(stored)} tensors")
    heads = settings["attention.head_count"]
    head_dim = settings.get("attention.key_length", width // heads)
    scaling = settings.get("rope.scaling.type", "linear")
    refusals = {
        "a mixture of experts": settings.get("expert_count"),
        "soft-capped logits": settings.get("attn_logit_softcapping")
        or settings.get("final_logit_softcapping"),
        "bidirectional attention": not settings.get("attention.causal", True),
        "RoPE on part of a head": settings.get("rope.dimension_count", head_dim) != head_dim,
        f"{scaling} RoPE scaling": scaling not in ("none", "linear"),
    }
    for feature, present in refusals.items():
        if present:
            raise unsupported(path, feature)

    factor = 1.0 if scaling == "none" else settings.get("rope.scaling.factor") or 1.0
    divisors = (factor,)
    if _ROPE_DIVISORS in stored:
        divisors = tuple((stored[_ROPE_DIVISORS].read_vector() * factor).tolist())
        if len(divisors) != head_dim // 2:
            raise ValueError(f"{_ROPE_DIVISORS} has {len(divisors)} values for {head_dim // 2} pairs")
    default_base = variants.GEMMA_GLOBAL_ROPE.base if family == "gemma3" else 10_000.0
    config = ModelConfig(
        family=family,
        vocab_size=stored[_NAMES["embedding"]].shape[0],
        layers=layers,
        width=width,
        ffn_width=settings["feed_forward_length"],
        heads=heads,
        kv_heads=settings.get("attention.head_count_kv", heads),
        head_dim=head_dim,
        context=settings["context_length"],
        query_scale=head_dim**-0.5,
        rope=Rope(settings.get("rope.freq_base", default_base), divisors),
        norm_eps=settings["attention.layer_norm_rms_epsilon"],
        tied_head=_NAMES["head"] not in stored,
        qk_norm=family != "llama",
    )
    if family != "gemma3":
        return config
    window = settings.get("attention.sliding_window", 0)
    pattern = settings.get("attention.sliding_window_pattern", variants.GEMMA_PATTERN)
    if isinstance(pattern, int):
        local_layers = variants.local_layers(layers, pattern)
    else:
        local_layers = tuple(np.flatnonzero(pattern).tolist())
    return replace(
        config,
        vocab_size=variants.gemma_vocab(config.vocab_size),
        query_scale=variants.gemma_query_scale(layers, width, heads, head_dim),
        embedding_scale=width**0.5,
        activation="gelu",
        post_norms=True,
        local_layers=local_layers if window else (),
        window=window,
        local_rope=Rope(settings.get("rope.freq_base_swa", variants.GEMMA_LOCAL_ROPE.base)),
    )


def _pair_halves(tensor: Tensor, head_dim: int) -> Tensor:
    """Undo the converter's shuffle of each head's rows, which makes RoPE's partners neighbours."""

    def read(rows: slice) -> np.ndarray:
        start, stop = rows.start // head_dim * head_dim, -(-rows.stop // head_dim) * head_dim
        heads = tensor.open()(slice(start, stop))
        halves = heads.reshape(-1, head_dim // 2, 2, heads.shape[1]).swapaxes(1, 2).reshape(heads.shape)
        return halves[rows.start - start : rows.stop - start]

    return replace(tensor, open=lambda: read)


def _sampling(metadata: dict[str, Any], config: ModelConfig) -> Sampling:
    default = variants.GEMMA_SAMPLING if config.family == "gemma3" else Sampling()
    return Sampling(
        temperature=metadata.get("general.sampling.temp", default.temperature),
        top_k=max(0, metadata.get("general.sampling.top_k", default.top_k)),
        top_p=metadata.get("general.sampling.top_p", default.top_p),
    )


def _stop_tokens(metadata: dict[str, Any], config: ModelConfig) -> frozenset[int]:
    tokens = {metadata.get(f"tokenizer.ggml.{end}_token_id", -1) for end in ("eos", "eot", "eom")}
    if config.family == "gemma3":
        tokens |= variants.GEMMA_STOP_TOKENS
    else:
        pieces = metadata.get("tokenizer.ggml.tokens", ())
        tokens |= {token for token, piece in enumerate(pieces) if piece in END_PIECES}
    return frozenset(token for token in tokens if 0 <= token < config.vocab_size)
