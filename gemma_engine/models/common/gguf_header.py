"""A GGUF file's keys, by llama.cpp's conventions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemma_engine.models.common.config import UnsupportedError, equal_layers
from gemma_engine.types import LayerSpec, ModelConfig, Rope


@dataclass(frozen=True)
class GgufHeader:
    settings: Mapping[str, Any]  # the metadata, less the architecture's name in front of its keys
    # What only the tensors tell:
    embedding_rows: int
    has_head: bool
    rope_divisors: np.ndarray | None = None
    tensors: Collection[str] = ()

    def config(self, family: str, default_rope_base: float = 10_000.0) -> ModelConfig:
        """From the keys that most families share, with all layers alike."""
        settings = self.settings
        width = settings["embedding_length"]
        heads = settings["attention.head_count"]
        head_dim = settings.get("attention.key_length", width // heads)
        refusals = {
            "a mixture of experts": settings.get("expert_count"),
            "soft-capped logits": settings.get("attn_logit_softcapping")
            or settings.get("final_logit_softcapping"),
            "bidirectional attention": not settings.get("attention.causal", True),
            "RoPE on part of a head": settings.get("rope.dimension_count", head_dim) != head_dim,
            "RoPE that scales attention": settings.get("rope.scaling.attn_factor", 1) != 1,
        }
        for feature, present in refusals.items():
            if present:
                raise UnsupportedError(feature)
        spec = LayerSpec(
            heads=heads,
            kv_heads=settings.get("attention.head_count_kv", heads),
            head_dim=head_dim,
            ffn_width=settings["feed_forward_length"],
            query_scale=head_dim**-0.5,
            rope=Rope(settings.get("rope.freq_base", default_rope_base), self._divisors(head_dim)),
        )
        return ModelConfig(
            family=family,
            vocab_size=self.embedding_rows,
            width=width,
            context=settings["context_length"],
            layers=equal_layers(spec, settings["block_count"]),
            norm_eps=settings["attention.layer_norm_rms_epsilon"],
            tied_head=not self.has_head,
        )

    def _divisors(self, head_dim: int) -> tuple[float, ...]:
        scaling = self.settings.get("rope.scaling.type", "linear")
        if scaling not in ("none", "linear"):
            raise UnsupportedError(f"{scaling} RoPE scaling")
        by_old_name = self.settings.get("rope.scale_linear")
        given = self.settings.get("rope.scaling.factor") or by_old_name
        factor = 1.0 if scaling == "none" else given or 1.0
        if self.rope_divisors is None:
            return (factor,)
        if len(self.rope_divisors) != head_dim // 2:
            raise ValueError(f"rope_freqs has {len(self.rope_divisors)} values for {head_dim // 2} pairs")
        return tuple((self.rope_divisors * factor).tolist())
