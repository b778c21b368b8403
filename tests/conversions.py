"""A tiny Gemma 4 in the other formats: GGUF as llama.cpp's converter wrote it, and Orbax as Google has it."""

import hashlib
import json
import re

import gguf
import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import load_file

from tests.goldens import FOLDER, load_golden

RECORD = FOLDER / "conversions.json"


REARRANGEMENTS = {  # that llama.cpp's converter makes of a tower's tensors
    "none": lambda values: values,
    "plus one": lambda values: values + 1,
    "channels first": lambda values: (
        values.reshape(len(values) if values.ndim > 1 else 1, -1, 3).swapaxes(1, 2)
        if values.ndim and values.shape[-1] % 3 == 0
        else values
    ),
    "x and y first": lambda values: values.swapaxes(0, 1) if values.ndim == 3 else values,
    "softplus": lambda values: np.float32(np.logaddexp(0, values, dtype=np.float64)),
}


def hf_tensors(folder):
    return {name: each.astype(np.float32) for name, each in load_file(folder / "model.safetensors").items()}


def write_converted(name, folder, path, change=None, change_keys=None):
    """`change` may alter the tensors, each a pair of its values and its type."""
    record, originals = json.loads(RECORD.read_text())[name], hf_tensors(folder)
    tensors = {
        tensor: (originals[source] if isinstance(source, str) else np.float32(source), kind)
        for tensor, (kind, source) in record["tensors"].items()
    }
    keys = change_keys(record["keys"]) if change_keys else record["keys"]
    write_gguf(path, keys, change(tensors) if change else tensors)
    assert change or change_keys or hashlib.sha256(path.read_bytes()).hexdigest() == record["sha256"]
    return path


def write_seeing_gguf(name, folder, path, change=None):
    """The decoder of a model that `write_seeing_model` wrote, whose tokenizer has more markers."""

    def with_markers(keys):
        for token in json.loads((folder / "tokenizer.json").read_text())["added_tokens"][-3:]:
            keys["tokenizer.ggml.tokens"][1][token["id"]] = token["content"]
            keys["tokenizer.ggml.token_type"][1][token["id"]] = gguf.TokenType.CONTROL
        return keys

    return write_converted(name, folder, path, change, with_markers)


def write_mmproj(name, folder, path, change=None):
    """Of a model that `write_seeing_model` or `write_hearing_model` wrote."""
    hears = "audio_token_id" in json.loads((folder / "config.json").read_text())
    record = (load_golden("audio")["mmproj"] if hears else load_golden("mmproj"))[name]
    originals = hf_tensors(folder)
    tensors = {
        tensor: (np.ascontiguousarray(REARRANGEMENTS[how](originals[source])).reshape(shape), kind)
        for tensor, (kind, shape, source, how) in record["tensors"].items()
    }
    write_gguf(path, record["keys"], change(tensors) if change else tensors)
    return path


def write_gguf(path, keys, tensors):
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture")[1])
    for key, (types, value) in keys.items():
        writer.add_key_value(key, value, *(gguf.GGUFValueType[each] for each in types))
    for tensor, (values, kind) in tensors.items():
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(tensor, gguf.quants.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def orbax_tree(folder):
    """The parameters of the `gemma` library's `Transformer`."""
    hf = {re.sub(r"^model\.(language_model\.)?|\.weight$", "", k): v for k, v in hf_tensors(folder).items()}
    depth, width = sum(name.endswith("layer_scalar") for name in hf), len(hf["norm"])
    tree = {"embedder": {"input_embedding": hf["embed_tokens"]}, "final_norm": {"scale": hf["norm"]}}
    if (table := hf.get("embed_tokens_per_layer")) is not None:
        tree["embedder"] |= {
            "per_layer_embeddings": table.reshape(len(table), depth, -1),
            "per_layer_model_projection": {"w": hf["per_layer_model_projection"].T.reshape(width, depth, -1)},
            "per_layer_projection_norm": {"scale": hf["per_layer_projection_norm"]},
        }
    for index in range(depth):
        prefix = f"layers.{index}."
        tree[f"layer_{index}"] = _orbax_layer(
            {k.removeprefix(prefix): v for k, v in hf.items() if k.startswith(prefix)}
        )
    return tree


def _orbax_layer(hf):
    head, width = len(hf["self_attn.q_norm"]), len(hf["input_layernorm"])

    def heads(name):
        return hf[f"self_attn.{name}_proj"].reshape(-1, head, width).swapaxes(1, 2)

    attention = {"q_einsum": heads("q"), "attn_vec_einsum": hf["self_attn.o_proj"].T.reshape(-1, head, width)}
    attention |= (
        {"kv_einsum": np.stack([heads("k"), heads("v")])}
        if "self_attn.v_proj" in hf
        else {"k_einsum": heads("k")}
    )
    mlp = {
        "gating_einsum": {"w": np.stack([hf["mlp.gate_proj"], hf["mlp.up_proj"]])},
        "linear": {"w": hf["mlp.down_proj"].T},
    }
    layer = {
        "attn": {name: {"w": each} for name, each in attention.items()},
        "mlp": mlp,
        "skip_scale": hf["layer_scalar"],
    }
    layer["attn"] |= {
        "query_norm": {"scale": hf["self_attn.q_norm"]},
        "key_norm": {"scale": hf["self_attn.k_norm"]},
    }
    norms = {
        "pre_attention_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "pre_ffw_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    if "per_layer_projection" in hf:
        layer |= {name: {"w": hf[name].T} for name in ("per_layer_input_gate", "per_layer_projection")}
        norms["post_per_layer_input_norm"] = "post_per_layer_input_norm"
    if (gate_up := hf.get("experts.gate_up_proj")) is not None:
        layer["mlp2"], layer["mlp"] = (
            mlp,
            {
                "gating_einsum": {"w": gate_up.reshape(len(gate_up), 2, -1, width)},
                "linear": {"w": hf["experts.down_proj"].swapaxes(1, 2)},
                "router_logits": {"w": hf["router.proj"].T},
                "router_scale": hf["router.scale"],
                "per_expert_scale": hf["router.per_expert_scale"],
            },
        )
        norms |= {
            "pre_ffw2_norm": "pre_feedforward_layernorm",
            "post_ffw2_norm": "post_feedforward_layernorm_1",
            "pre_ffw_norm": "pre_feedforward_layernorm_2",
            "post_ffw1_norm": "post_feedforward_layernorm_2",
        }
    return layer | {name: {"scale": hf[source]} for name, source in norms.items()}


def write_orbax(folder, path, more=None):
    import jax
    import orbax.checkpoint as ocp

    tree = jax.tree.map(lambda each: np.ascontiguousarray(each, bfloat16), orbax_tree(folder) | (more or {}))
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler()).save(path, tree)
    (path / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    return path
