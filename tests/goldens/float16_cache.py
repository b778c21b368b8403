"""Gemma 4 in float32 transformers, but with keys and values in float16, as the engine keeps them.

Its attention is so sharp that this rounding would otherwise be most of the error, and hide small faults.
"""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.gemma4.modeling_gemma4 import eager_attention_forward

NAME = "float16_cache"


def attend(module, queries, keys, values, *arguments, **options):
    """Rounding here, not in a `Cache`, also reaches shared layers, assistants, and passes with no cache."""
    return eager_attention_forward(
        module, queries, keys.half().float(), values.half().float(), *arguments, **options
    )


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, eager_mask)


def with_float16_cache(model):
    """Only Gemma 4's decoder changes: other models and vision towers are left as they are."""
    if model.config.model_type.startswith("gemma4"):
        model.config.get_text_config()._attn_implementation = NAME
    return model
