"""The five published sizes, in the words of their config.json."""

from dataclasses import replace
from typing import Any

from gemma_engine.models.common import HfSettings, Preset
from gemma_engine.models.gemma4.audio import CONFORMER, PROJECTOR
from gemma_engine.models.gemma4.config import GLOBAL, HF_DEFAULTS, LOCAL, config_from_hf
from gemma_engine.models.gemma4.vision import EMBEDDER, TOWER
from gemma_engine.types import AudioConfig, TowerConfig

_SHAPE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "num_global_key_value_heads",
)
_SMALL = {"model_type": "gemma4_text"}
_LARGE = {"model_type": "gemma4_unified_text", "attention_k_eq_v": True}
_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_E2B = {"use_double_wide_mlp": True, "layer_types": ([LOCAL] * 4 + [GLOBAL]) * 7}

SETTINGS: dict[str, dict[str, Any]] = {
    size: {
        **HF_DEFAULTS,
        "final_logit_softcapping": 30.0,
        **dict(zip(_SHAPE_KEYS, shape, strict=True)),
        **own,
    }
    for size, shape, own in (
        ("E2B", (35, 1536, 6144, 8, 1, 1), {**_SMALL, **_E2B, "num_kv_shared_layers": 20}),
        ("E4B", (42, 2560, 10240, 8, 2, 2), {**_SMALL, "num_kv_shared_layers": 18}),
        ("12B", (48, 3840, 15360, 16, 8, 1), _LARGE),
        ("26B-A4B", (30, 2816, 2112, 16, 8, 2), {**_LARGE, **_EXPERTS}),
        ("31B", (60, 5376, 21504, 32, 16, 4), _LARGE),
    )
}
_BANNED = {"12B": (258882, 258883)}  # the ends of an image and of a sound
_LARGE_TOWER = {
    "vision_config": {
        "num_hidden_layers": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 72,
        "standardize": True,
    },
    "text_config": {"use_bidirectional_attention": "vision"},
}


def _tower(size: str) -> TowerConfig:
    decoder = config_from_hf(HfSettings(SETTINGS[size]))
    text = {"text_config": dict[str, Any]()}
    if size == "12B":
        return EMBEDDER.config_from_hf(text | {"vision_config": {}}, {}, decoder)
    small = text | {"vision_config": {"use_clipped_linears": True}}
    return TOWER.config_from_hf(small if size.startswith("E") else _LARGE_TOWER, {}, decoder)


def _audio_tower(size: str) -> AudioConfig | None:
    hearing = {"E2B": CONFORMER, "E4B": CONFORMER, "12B": PROJECTOR}.get(size)
    return hearing.config_from_hf({}, config_from_hf(HfSettings(SETTINGS[size]))) if hearing else None


PRESETS = {
    f"gemma-4-{size.lower()}": Preset(
        served_name=f"gemma-4-{size.lower()}-it",
        config=replace(config_from_hf(HfSettings(settings)), banned_tokens=_BANNED.get(size, ())),
        hf_repo=f"google/gemma-4-{size}-it",
        kaggle_handle=f"google/gemma-4/transformers/gemma-4-{size.lower()}-it",
        gguf_repo=f"ggml-org/gemma-4-{size}-it-GGUF",
        is_gated=False,
        tower=_tower(size),
        audio_tower=_audio_tower(size),
    )
    for size, settings in SETTINGS.items()
}
