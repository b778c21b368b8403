"""A config.json, by the conventions of transformers."""

from typing import Any

import numpy as np

from gemma_engine.models.common.config import UnsupportedError, equal_layers
from gemma_engine.types import Activation, LayerSpec, ModelConfig, Rope

_REFUSED = {
    "attention_bias": "biases",
    "mlp_bias": "biases",
    "attn_logit_softcapping": "soft-capped logits",
    "final_logit_softcapping": "soft-capped logits",
    "use_bidirectional_attention": "bidirectional attention",
    "attention_chunk_size": "chunked attention",
    "use_sliding_window": "Qwen's sliding window",
}
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu"}


class HfSettings(dict[str, Any]):
    """The text model's keys, with its family's defaults filled in."""

    def config(
        self, family: str, activation_key: str = "hidden_act", layer_type: str | None = None
    ) -> ModelConfig:
        """From the keys that most families share, with all layers alike."""
        for key, feature in _REFUSED.items():
            if self.get(key):
                raise UnsupportedError(f"{feature} ({key})")
        if self.get("is_causal") is False:
            raise UnsupportedError("bidirectional attention (is_causal)")
        if self[activation_key] not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {self[activation_key]!r}")
        width = self["hidden_size"]
        heads = self["num_attention_heads"]
        head_dim = self.get("head_dim") or width // heads
        rope = {"rope_theta": self["rope_theta"]} | (self.get("rope_scaling") or {})
        spec = LayerSpec(
            heads=heads,
            kv_heads=self.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            ffn_width=self["intermediate_size"],
            query_scale=head_dim**-0.5,
            rope=self.rope(rope, layer_type, head_dim),
        )
        return ModelConfig(
            family=family,
            vocab_size=self["vocab_size"],
            width=width,
            context=self["max_position_embeddings"],
            layers=equal_layers(spec, self["num_hidden_layers"]),
            norm_eps=float(self["rms_norm_eps"]),
            activation=_ACTIVATIONS[self[activation_key]],
            tied_head=bool(self["tie_word_embeddings"]),
        )

    def rope(self, older: dict[str, Any], layer_type: str | None, head_dim: int) -> Rope:
        """`rope_parameters` overrides the `older` keys. Some families give it for each type of layer."""
        newer = self.get("rope_parameters") or {}
        rope = older | ((newer.get(layer_type) or {}) if layer_type else newer)
        base = float(rope["rope_theta"])
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "proportional":
            # The first pairs turn as they would in a whole head, and the rest not at all.
            turning = int(rope.get("partial_rotary_factor", 1) * head_dim // 2)
            return Rope(
                base, (float(rope.get("factor", 1)),) * turning + (np.inf,) * (head_dim // 2 - turning)
            )
        if (self | rope).get("partial_rotary_factor") not in (None, 1):
            raise UnsupportedError("RoPE on part of a head")
        if kind == "default":
            return Rope(base)
        if kind == "linear":
            return Rope(base, (float(rope["factor"]),))
        if kind != "llama3":
            raise UnsupportedError(f"{kind} RoPE scaling")
        # Pairs that turn often in the original context keep their speed; slow ones are divided by the factor.
        frequencies = base ** (-np.arange(0, head_dim, 2) / head_dim)
        turns = rope["original_max_position_embeddings"] * frequencies / 2 / np.pi
        speeds = np.interp(
            turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1]
        )
        return Rope(base, tuple((1 / speeds).astype(np.float32).tolist()))
