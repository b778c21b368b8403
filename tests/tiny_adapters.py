"""LoRA adapters for the tiny models, in PEFT's layout.

tests/goldens/adapters.json holds what PEFT computes with them: after any change here, write that again.
"""

import json
import zlib

import gguf
import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

WEIGHTS = "adapter_model.safetensors"
ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
PER_LAYER = ["per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
# Each one's base, and its adapter_config.json.
SHARING = {
    "plain": ("gemma-27b-like", {"r": 16, "lora_alpha": 8, "target_modules": ATTENTION + MLP}),
    "patterns": (
        "gemma-27b-like",
        {
            "r": 3,
            "lora_alpha": 2,
            "use_rslora": True,
            "target_modules": ["v_proj", "up_proj"],
            "rank_pattern": {"up_proj": 37},
            "alpha_pattern": {r"layers\.1\.self_attn\.v_proj": 5},
        },
    ),
    "llama": ("llama3", {"r": 8, "lora_alpha": 4, "target_modules": ATTENTION + MLP}),
    "biased-base": ("qwen2.5", {"r": 8, "lora_alpha": 4, "target_modules": ATTENTION}),
    "per-layer": ("gemma-e2b-like", {"r": 8, "lora_alpha": 4, "target_modules": ATTENTION + MLP + PER_LAYER}),
    "keys-as-values": ("gemma-12b-like", {"r": 8, "lora_alpha": 4, "target_modules": ATTENTION}),
    "routed": ("gemma-26b-like", {"r": 8, "lora_alpha": 4, "target_modules": ["proj", "o_proj"]}),
}
_SMALL = {"r": 4, "lora_alpha": 2, "target_modules": ["q_proj"]}
ALONE = {
    "trained-head": ("qwen3", _SMALL | {"modules_to_save": ["lm_head", "post_attention_layernorm"]}),
    "trained-embedding": ("qwen3", _SMALL | {"modules_to_save": ["embed_tokens"]}),
    "on-the-head": ("qwen3", _SMALL | {"target_modules": ["lm_head", "q_proj"]}),
    "on-the-embedding": ("gemma-27b-like", _SMALL | {"target_modules": ["embed_tokens", "q_proj"]}),
    "trained-tokens": ("qwen3", _SMALL | {"trainable_token_indices": list(range(500, 0, -7))}),
}
ON_HYBRID = {
    "delta-net": ("hybrid", {"r": 8, "lora_alpha": 4, "target_modules": DELTA_NET + ATTENTION + MLP}),
}
ADAPTERS = SHARING | ALONE | ON_HYBRID


def write_tiny_adapter(name, folder, base, seed=0, **changes):
    """`base` is the folder of its model. The weights that it makes are about half the size of the model's."""
    settings = ADAPTERS[name][1] | changes
    random, tensors = np.random.RandomState(zlib.crc32(name.encode()) ^ seed), {}

    def matrix(*shape):
        return (random.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)

    for module, shape in _modules(base).items():
        last, parts = module.rpartition(".")[2], {}
        if last in settings["target_modules"]:
            rank = settings.get("rank_pattern", {}).get(last, settings["r"])
            if last == "embed_tokens":
                parts = {
                    "lora_embedding_A": matrix(shape[0], rank).T,
                    "lora_embedding_B": matrix(rank, shape[1]).T,
                }
            else:
                parts = {"lora_A.weight": matrix(rank, shape[1]), "lora_B.weight": matrix(shape[0], rank)}
        elif last in settings.get("modules_to_save", ()):
            parts = {"weight": matrix(*shape) + np.float32(len(shape) == 1)}
        elif last == "embed_tokens" and (tokens := settings.get("trainable_token_indices")):
            parts = {"token_adapter.trainable_tokens_delta": matrix(len(tokens), shape[1])}
        tensors |= {
            f"base_model.model.{module}.{part}": np.ascontiguousarray(each) for part, each in parts.items()
        }

    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    common = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(common | settings))
    return folder


def write_gguf_adapter(path, folder, architecture="llama", alpha=4.0):
    """As llama.cpp's converter does, which shuffles the rows of each head of queries and keys."""
    writer, names = gguf.GGUFWriter(path, architecture), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 9)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, values in load_file(folder / WEIGHTS).items():
        module, half, _ = name.removeprefix("base_model.model.").rsplit(".", 2)
        if half == "lora_B" and module.endswith(("q_proj", "k_proj")):
            values = values[
                [head + i + side for head in range(0, len(values), 32) for i in range(16) for side in (0, 16)]
            ]
        writer.add_tensor(f"{names.get_name(module)}.weight.{half.lower()}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    return path


def _modules(base):
    """The shapes of their weights, by the paths that transformers gives them once they are loaded."""
    with safe_open(base / "model.safetensors", "numpy") as file:
        names = sorted(name for name in file.keys() if name.endswith(".weight") and "vision" not in name)  # noqa: SIM118
        names = [name for name in names if not name.startswith("mtp.")]  # transformers skips that layer
        shapes = {
            name.removesuffix(".weight").replace(
                "language_model.model", "model.language_model"
            ): file.get_slice(name).get_shape()
            for name in names
        }
    if json.loads((base / "config.json").read_text())["model_type"] == "qwen3_5":
        # AutoModelForCausalLM gives its text model alone.
        shapes = {name.replace("language_model.", ""): shape for name, shape in shapes.items()}
    return {
        "lm_head": next(shape for name, shape in shapes.items() if name.endswith("embed_tokens"))
    } | shapes
