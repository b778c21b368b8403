"""Write models with random weights as Q8_0 GGUF files that both servers load: true shapes, for speed alone.

python -m loadtest.race.random_models FOLDER --vocabularies LLAMA_CPP/models
"""

import argparse
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quant

from gemma_engine.layers.architecture import LAYER_TABLE
from gemma_engine.loading.formats.gguf_file import read_gguf
from gemma_engine.models import FAMILIES, PRESETS, architecture_of
from gemma_engine.models.common import GgufHeader
from gemma_engine.types import ModelConfig
from loadtest.race.rows import Q8_E2B, Q8_EXPERTS, Q8_HYBRID

BYTE_RMS = 73.9
QWEN_KEYS = {  # of Qwen3.5-0.8B
    **{"block_count": 24, "context_length": 262_144, "embedding_length": 1024, "feed_forward_length": 3584},
    **{"attention.head_count": 8, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6},
    **{"attention.key_length": 256, "attention.value_length": 256, "full_attention_interval": 4},
    **{"rope.freq_base": 1e7, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]},
    **{"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16},
    **{"ssm.time_step_rank": 16, "ssm.inner_size": 2048},
}


def write_random(config: ModelConfig, keys: dict[str, Any], vocabulary: Path, path: Path) -> None:
    writer = gguf.GGUFWriter(path, config.family)
    tokenizer = {
        key: value for key, value in read_gguf([vocabulary])[0].items() if key.startswith("tokenizer.")
    }
    spare = range(len(tokenizer["tokenizer.ggml.tokens"]), config.vocab_size)
    tokenizer["tokenizer.ggml.tokens"] = [
        *tokenizer["tokenizer.ggml.tokens"],
        *(f"[PAD{id}]" for id in spare),
    ]
    tokenizer["tokenizer.ggml.token_type"] = np.append(
        tokenizer["tokenizer.ggml.token_type"], np.full(len(spare), gguf.TokenType.UNUSED)
    )
    for key, value in ({f"{config.family}.{key}": value for key, value in keys.items()} | tokenizer).items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        is_count = isinstance(value, int) and not isinstance(value, bool)
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
        )

    tensors = {name: (shape, fill) for name, shape, fill in gguf_tensors(config)}
    if len(divisors := np.minimum(config.layers[-1].rope.divisors, 1e30).astype(np.float32)) > 1:
        tensors["rope_freqs.weight"] = divisors.shape, divisors
    for name, (shape, _) in tensors.items():
        if is_float(name, shape):
            writer.add_tensor_info(name, shape, np.dtype(np.float32), 4 * math.prod(shape))
        else:
            stored = gguf.quant_shape_to_byte_shape(shape, Quant.Q8_0)
            writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), Quant.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, (shape, fill) in tensors.items():
        if len(shape) == 1:
            writer.write_tensor_data(np.full(shape, fill, np.float32))
        elif is_float(name, shape):
            writer.write_tensor_data(
                random.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)
            )
        else:
            blocks = random.integers(0, 1 << 16, (math.prod(shape) // 32, 17), np.uint16)
            blocks[:, 0] = blocks[:, 0] & 0x8000 | np.float16(shape[-1] ** -0.5 / BYTE_RMS).view(np.uint16)
            writer.write_tensor_data(blocks.view(np.uint8))
    writer.close()


def is_float(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or "ffn_gate_inp" in name or "conv1d" in name


def gemma4_keys(config: ModelConfig) -> dict[str, Any]:
    local = config.layers[0]
    full = config.layers[-1]
    experts = config.layers[0].experts
    keys = {
        "block_count": len(config.layers),
        "context_length": config.context,
        "embedding_length": config.width,
        "embedding_length_per_layer_input": local.per_layer_width or 0,
        "feed_forward_length": [spec.ffn_width for spec in config.layers],
        "final_logit_softcapping": config.logit_cap,
        "attention.head_count": local.heads,
        "attention.head_count_kv": [spec.kv_heads for spec in config.layers],
        "attention.layer_norm_rms_epsilon": config.norm_eps,
        "attention.shared_kv_layers": len(config.layers) - 1 - config.last_writer,
        "attention.sliding_window": local.window,
        "attention.sliding_window_pattern": [spec.window is not None for spec in config.layers],
    }
    for suffix, spec in (("", full), ("_swa", local)):
        sizes = "attention.key_length", "attention.value_length", "rope.dimension_count"
        keys |= {key + suffix: spec.head_dim for key in sizes} | {f"rope.freq_base{suffix}": spec.rope.base}
    if experts:
        keys |= {"expert_count": experts.count, "expert_used_count": experts.chosen}
        keys["expert_feed_forward_length"] = experts.width
    return keys


def gguf_tensors(config: ModelConfig) -> Iterator[tuple[str, tuple[int, ...], Any]]:
    """Names, shapes and what vectors hold, as llama.cpp's converter leaves them."""
    names = FAMILIES[config.family].tensor_names
    depth = len(config.layers)
    experts = config.layers[0].experts
    for weight, layers in architecture_of(config).stacks.values():
        for role, shape in weight.parts.items():
            if role == LAYER_TABLE:
                shape = config.vocab_size, depth * shape[1]
            elif role == "embedding_in":
                shape = depth * shape[0], shape[1]
            elif "each head" in names[role].gguf:
                shape = 2 * shape[0], shape[1]
            elif len(shape) == 3:
                shape = shape[0], shape[2]
            elif experts and role.startswith("experts_") and weight.is_matrix:
                shape = experts.count, len(weight.parts) * shape[0] // experts.count, shape[1]
            name = re.split(r"[|\[]", names[role].gguf)[0]  # its first spelling, without the part
            yield from ((name.format(layer), shape, weight.typical) for layer in layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vocabularies", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--expert-layers", type=int, default=18, choices=range(6, 31, 6), help="0.8 GiB each")
    parser.add_argument("--only", default="", metavar="TEXT", help="those with this in their names")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    small = PRESETS["gemma-4-e2b"].config
    large = PRESETS["gemma-4-26b-a4b"].config
    large = replace(large, layers=large.layers[: arguments.expert_layers])
    hybrid = FAMILIES["qwen35"].config_from_gguf(GgufHeader(QWEN_KEYS, 248_320, has_head=False))
    for name, config, keys, vocabulary in (
        (Q8_E2B, small, gemma4_keys(small), "gemma-4"),
        (Q8_EXPERTS, large, gemma4_keys(large), "gemma-4"),
        (Q8_HYBRID, hybrid, QWEN_KEYS, "qwen35"),
    ):
        if arguments.only in name:
            write_random(
                config,
                keys,
                arguments.vocabularies / f"ggml-vocab-{vocabulary}.gguf",
                arguments.folder / name,
            )


if __name__ == "__main__":
    main()
