"""Gemma 3's text model: five layers with a window to each without, and a norm on each side of every block."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gemma_engine.models.common import Family, GgufHeader, HfSettings, Preset, TensorNames, UnsupportedError
from gemma_engine.models.common.gemma_tokenizer import gemma_format, gemma_tokenizer
from gemma_engine.models.gemma3 import definition
from gemma_engine.models.gemma3.vision import PUBLISHED, VISION
from gemma_engine.text import ChatOptions, Message, Tokenizer
from gemma_engine.text.byte_vocabulary import ByteVocabulary
from gemma_engine.text.chat import take_turns
from gemma_engine.text.json_vocabulary import JsonVocabulary, unsplit_json_from_gguf
from gemma_engine.text.loading import folder_template, folder_vocabulary, gguf_template, reading
from gemma_engine.text.sentencepiece_vocabulary import (
    Kind,
    SentencePieceVocabulary,
    bpe_model,
    gguf_pieces,
)
from gemma_engine.text.template import JinjaFormat
from gemma_engine.text.vocabulary import BYTE_PIECE, SPACE, Vocabulary
from gemma_engine.types import WHOLE_PROMPT, Defaults, LayerSpec, ModelConfig, Rope, Sampling

logger = logging.getLogger(__name__)

VOCAB_SIZE = 262_144  # files of the larger sizes list an image token and padding after these
PATTERN = 6  # every sixth layer is global
LOCAL_ROPE = Rope(10_000.0)
GLOBAL_ROPE = Rope(1_000_000.0)

SPECIAL_TOKENS = {
    "<pad>": 0,
    "<eos>": 1,
    "<bos>": 2,
    "<unk>": 3,
    "<start_of_turn>": 105,
    "<end_of_turn>": 106,
    "<start_of_image>": 255_999,
    "<end_of_image>": 256_000,
}
TURN_MARKERS = ("<start_of_turn>", "<end_of_turn>")
MARKERS = (*TURN_MARKERS, "<bos>", "<pad>", "<eos>", "<start_of_image>", "<end_of_image>")
# The pieces that are matched whole, before any merge: runs of white space, and tags.
WHOLE_PIECE = re.compile(rf"\n+|\t+|{SPACE}{{2,}}|</?\w+>|\[multimodal\]")


def _in_layer(hf: str, gguf: str, orbax: str) -> TensorNames:
    return TensorNames(f"layers.{{}}.{hf}.weight", f"blk.{{}}.{gguf}.weight", f"layer_{{}}/{orbax}")


class Gemma3(Family):
    name = "gemma3"
    title = "Gemma 3"
    hf_model_types: tuple[str, ...] = ("gemma3", "gemma3_text")
    gguf_embedder = "gemma-embedding"
    hf_defaults: Mapping[str, Any] = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "rope_theta": GLOBAL_ROPE.base,
        "rope_local_base_freq": LOCAL_ROPE.base,
        "sliding_window": 4096,
        "sliding_window_pattern": PATTERN,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
    }
    tensor_names: Mapping[str, TensorNames] = {
        "embedding": TensorNames("embed_tokens.weight", "token_embd.weight", "embedder"),
        "head": TensorNames("lm_head.weight", "output.weight"),
        "final_norm": TensorNames("norm.weight", "output_norm.weight|norm.weight", "final_norm"),
        "query": _in_layer("self_attn.q_proj", "attn_q", "attn/q_einsum"),
        "key": _in_layer("self_attn.k_proj", "attn_k", "attn/kv_einsum[0]"),
        "value": _in_layer("self_attn.v_proj", "attn_v", "attn/kv_einsum[1]"),
        "attention_out": _in_layer("self_attn.o_proj", "attn_output", "attn/attn_vec_einsum"),
        "gate": _in_layer("mlp.gate_proj", "ffn_gate", "mlp/gating_einsum[0]"),
        "up": _in_layer("mlp.up_proj", "ffn_up", "mlp/gating_einsum[1]"),
        "down": _in_layer("mlp.down_proj", "ffn_down", "mlp/linear"),
        "attention_norm": _in_layer("input_layernorm", "attn_norm", "pre_attention_norm"),
        "post_attention_norm": _in_layer(
            "post_attention_layernorm", "post_attention_norm", "post_attention_norm"
        ),
        "ffn_norm": _in_layer("pre_feedforward_layernorm", "ffn_norm", "pre_ffw_norm"),
        "post_ffn_norm": _in_layer("post_feedforward_layernorm", "post_ffw_norm", "post_ffw_norm"),
        "query_norm": _in_layer("self_attn.q_norm", "attn_q_norm", "attn/_query_norm"),
        "key_norm": _in_layer("self_attn.k_norm", "attn_k_norm", "attn/_key_norm"),
    }
    gain_offset = 1.0
    visions = (VISION,)
    defaults = Defaults(Sampling(temperature=1.0, top_k=64, top_p=0.95))
    stop_tokens = frozenset({SPECIAL_TOKENS["<eos>"], SPECIAL_TOKENS["<end_of_turn>"]})
    lens_bands: Mapping[tuple[int, int], tuple[int, int]] = {(18, 640): (10, 16), (26, 1152): (11, 24)}

    def __init__(self) -> None:
        self.presets = {
            "270m": _preset("270m", 18, 640, 2048, 4, 1, long=False),
            "1b": _preset("1b", 26, 1152, 6912, 4, 1, long=False),
            "4b": _preset("4b", 34, 2560, 10240, 8, 4, long=True),
            "12b": _preset("12b", 48, 3840, 15360, 16, 8, long=True),
            "27b": _preset("27b", 62, 5376, 21504, 32, 16, 128, long=True),
        }

    layer_weights = staticmethod(definition.layer_weights)
    forward = staticmethod(definition.forward)

    def config_from_hf(self, settings: HfSettings) -> ModelConfig:
        if settings.get("use_bidirectional_attention"):
            causal = HfSettings(settings, use_bidirectional_attention=False, is_causal=True)
            return bidirectional(self.config_from_hf(causal))
        plain = settings.config(self.name, "hidden_activation", "full_attention")
        if kinds := settings.get("layer_types"):
            if others := set(kinds) - {"sliding_attention", "full_attention"}:
                raise UnsupportedError(f"layers of the type {min(others)!r}")
            is_local = [kinds[index] == "sliding_attention" for index in range(len(plain.layers))]
        else:
            is_local = _by_pattern(len(plain.layers), settings["sliding_window_pattern"])
        older = {"rope_theta": settings["rope_local_base_freq"]}
        rope = settings.rope(older, "sliding_attention", plain.layers[0].head_dim)
        if not (window := settings["sliding_window"]) and any(is_local):
            raise ValueError(f"window is {window!r}")
        return _config(plain, settings["query_pre_attn_scalar"], is_local, window, rope)

    def config_from_gguf(self, header: GgufHeader) -> ModelConfig:
        if "rope.local.freq_base" in header.settings or "rope.freq_base" not in header.settings:
            header = replace(header, settings=_from_ollama(header.settings))
        plain = header.config(self.name, GLOBAL_ROPE.base)
        settings = header.settings
        window = settings.get("attention.sliding_window") or None
        if (len(plain.layers), plain.width, window) == (26, 1152, 1024):
            logger.warning(
                "This file gives Gemma 3 1B a window of 1024. Using the 512 that it was trained with."
            )
            window = 512
        pattern = settings.get("attention.sliding_window_pattern", PATTERN) if window else 1
        is_local = _by_pattern(len(plain.layers), pattern) if isinstance(pattern, int) else list(pattern)
        rope = Rope(settings.get("rope.freq_base_swa", LOCAL_ROPE.base))
        return _config(replace(plain, activation="gelu"), _query_scalar(plain), is_local, window, rope)

    @staticmethod
    def vocab_size(embedding_rows: int) -> int:
        """Multimodal checkpoints have 64 more rows than tokens, and those are random."""
        return VOCAB_SIZE if embedding_rows == VOCAB_SIZE + 64 else embedding_rows

    def with_added_tokens(self, config: ModelConfig, added: Mapping[int, str], rows: int) -> ModelConfig:
        ends = [token + 1 for token, piece in added.items() if token < rows and piece != "<image_soft_token>"]
        return replace(config, vocab_size=max([config.vocab_size, *ends]))

    def tokenizer_from_folder(self, folder: Path, config: ModelConfig) -> Tokenizer:
        with reading(f"the tokenizer in {folder}"):
            return _tokenizer(folder_vocabulary(folder, MARKERS, config.vocab_size), folder_template(folder))

    def tokenizer_from_gguf(self, metadata: Mapping[str, Any], config: ModelConfig) -> Tokenizer:
        with reading("the GGUF file's tokenizer"):
            is_from_json = metadata.get("tokenizer.ggml.model", "llama") != "llama"
            if is_from_json:  # it was converted without a tokenizer.model
                vocabulary = JsonVocabulary(unsplit_json_from_gguf(metadata), MARKERS)
                return _tokenizer(vocabulary, gguf_template(metadata))
            stored = gguf_pieces(metadata)[: max(VOCAB_SIZE, config.vocab_size)]
            pieces = ((piece, score, _piece_kind(piece, kind)) for piece, score, kind in stored)
            model = bpe_model(pieces, metadata.get("tokenizer.ggml.add_space_prefix", False))
            return _tokenizer(SentencePieceVocabulary(model, MARKERS), gguf_template(metadata))

    def chat_format(self, template: JinjaFormat) -> JinjaFormat:
        return gemma_format(template)

    def byte_tokenizer(self, config: ModelConfig) -> Tokenizer:
        return _tokenizer(ByteVocabulary(SPECIAL_TOKENS))


@dataclass(frozen=True)
class GemmaFormat:
    """For checkpoints with no template. Two roles take turns, and a system message is part of the user's."""

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        turns = "".join(
            f"<start_of_turn>{'model' if turn.role == 'assistant' else 'user'}\n{turn.content}<end_of_turn>\n"
            for turn in take_turns(messages)
        )
        return f"<bos>{turns}<start_of_turn>model\n"


def _config(
    plain: ModelConfig, query_scalar: float, is_local: list[bool], window: int | None, local_rope: Rope
) -> ModelConfig:
    """`plain` has the sizes, and the RoPE of the global layers."""
    full = replace(plain.layers[0], query_scale=query_scalar**-0.5)
    local = replace(full, window=window, rope=local_rope)
    return replace(
        plain,
        vocab_size=Gemma3.vocab_size(plain.vocab_size),
        layers=tuple(local if each else full for each, _ in zip(is_local, plain.layers, strict=True)),
        embedding_scale=plain.width**0.5,
    )


def bidirectional(config: ModelConfig) -> ModelConfig:
    """EmbeddingGemma's layers, whose window reaches half its length to each side.

    transformers 4.57 saves a fine-tune's window as 257, which is that reach plus one, in place of 512.
    """

    def both_ways(spec: LayerSpec) -> LayerSpec:
        if spec.window is None:
            return replace(spec, ahead=WHOLE_PROMPT)
        reach = spec.window - 1 if spec.window % 2 else spec.window // 2
        return replace(spec, window=reach + 1, ahead=reach)

    return replace(config, layers=tuple(map(both_ways, config.layers)))


def _from_ollama(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Its converter leaves much to its engine, and writes a soft cap that no Gemma 3 has."""
    is_long = settings["context_length"] >= 131_072 or "vision.block_count" in settings
    return {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": settings.get("rope.global.freq_base") or GLOBAL_ROPE.base,
        "rope.freq_base_swa": settings.get("rope.local.freq_base") or LOCAL_ROPE.base,
        "rope.scaling.factor": 8.0 if is_long else 1.0,
        **settings,
        "final_logit_softcapping": 0,
    }


def _by_pattern(layers: int, pattern: int) -> list[bool]:
    return [(index + 1) % pattern > 0 for index in range(layers)]


def _query_scalar(config: ModelConfig) -> float:
    """27b, known by its 62 layers, is the one size that does not scale queries by its head size."""
    spec = config.layers[0]
    return config.width / spec.heads if len(config.layers) == 62 else spec.head_dim


def _preset(
    size: str,
    layers: int,
    width: int,
    ffn_width: int,
    heads: int,
    kv_heads: int,
    head_dim: int = 256,
    *,
    long: bool,
) -> Preset:
    rope = Rope(GLOBAL_ROPE.base, (8.0,)) if long else GLOBAL_ROPE
    spec = LayerSpec(heads, kv_heads, head_dim, ffn_width, head_dim**-0.5, rope)
    plain = ModelConfig(
        Gemma3.name, VOCAB_SIZE, width, 131_072 if long else 32_768, (spec,) * layers, activation="gelu"
    )
    name = f"gemma-3-{size}-it"
    return Preset(
        served_name=name,
        config=_config(
            plain, _query_scalar(plain), _by_pattern(layers, PATTERN), 1024 if long else 512, LOCAL_ROPE
        ),
        hf_repo=f"google/{name}",
        kaggle_handle=f"google/gemma-3/flax/{'gemma-3' if size == '270m' else 'gemma3'}-{size}-it",
        gguf_repo=f"ggml-org/{name}-GGUF",
        lens=f"neuronpedia/jacobian-lens/{name}/jlens/Salesforce-wikitext/{name}_jacobian_lens.pt",
        tower=VISION.config_from_hf(PUBLISHED, {}, plain) if long else None,
    )


def _tokenizer(vocabulary: Vocabulary, template: JinjaFormat | None = None) -> Tokenizer:
    return gemma_tokenizer(vocabulary, TURN_MARKERS, gemma_format(template) if template else GemmaFormat())


def _piece_kind(piece: str, declared: int) -> int:
    """Converters disagree on Gemma's token types, so a piece's spelling decides its type."""
    if piece == "<unk>":
        return Kind.UNKNOWN
    if BYTE_PIECE.fullmatch(piece):
        return Kind.BYTE
    return Kind.USER_DEFINED if declared != Kind.NORMAL or WHOLE_PIECE.fullmatch(piece) else declared


FAMILY = Gemma3()
