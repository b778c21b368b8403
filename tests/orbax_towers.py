"""A tiny model's tower as the `gemma` library keeps it, by each array's path."""

import re

import numpy as np

from tests.conversions import hf_tensors


def orbax_tower(folder, config):
    prefix = r"^(model\.)?(vision_tower\.(vision_model\.)?|multi_modal_projector\.|embed_vision\.)"
    hf = {
        re.sub(prefix, "", name): each for name, each in hf_tensors(folder).items() if re.match(prefix, name)
    }
    return (_siglip if config.kind == "gemma3" else _gemma4)(hf, config)


def _siglip(hf, config):
    heads = config.heads, config.head_dim
    own = {"pos_embedding": hf["embeddings.position_embedding.weight"][None]}

    def add(path, name, leaf, arrange=np.transpose, bias_shape=-1):
        own[f"{path}/{leaf}"], own[f"{path}/bias"] = (
            arrange(hf[f"{name}.weight"]),
            hf[f"{name}.bias"].reshape(bias_shape),
        )

    add("embedding", "embeddings.patch_embedding", "kernel", lambda each: each.transpose(2, 3, 1, 0))
    add("Transformer/encoder_norm", "post_layernorm", "scale")
    for index in range(config.num_layers):
        block, layer = f"Transformer/encoderblock_{index}", f"encoder.layers.{index}"
        attention = f"{block}/MultiHeadDotProductAttention_0"
        for number in (0, 1):
            add(f"{block}/LayerNorm_{number}", f"{layer}.layer_norm{number + 1}", "scale")
            add(f"{block}/MlpBlock_0/Dense_{number}", f"{layer}.mlp.fc{number + 1}", "kernel")
        for part in ("query", "key", "value"):
            name = f"{layer}.self_attn.{part[0]}_proj"
            add(f"{attention}/{part}", name, "kernel", lambda each: each.T.reshape(-1, *heads), heads)
        add(
            f"{attention}/out",
            f"{layer}.self_attn.out_proj",
            "kernel",
            lambda each: each.T.reshape(*heads, -1),
        )
    return {f"SigLiPFromPatches_0/siglip_encoder/{path}": each for path, each in own.items()} | {
        "embedder/mm_input_projection/w": hf["mm_input_projection_weight"],
        "embedder/mm_soft_embedding_norm/scale": hf["mm_soft_emb_norm.weight"],
    }


def _gemma4(hf, config):
    def stacked(name):
        return np.stack([hf[f"encoder.layers.{index}.{name}"] for index in range(config.num_layers)])

    def by_head(part):
        matrices = stacked(f"self_attn.{part}_proj.linear.weight")
        return matrices.reshape(config.num_layers, config.heads, config.head_dim, -1).swapaxes(2, 3)

    output = stacked("self_attn.o_proj.linear.weight").swapaxes(1, 2)
    block = {
        "attn/q_einsum/w": by_head("q"),
        "attn/kv_einsum/w": np.stack([by_head("k"), by_head("v")], 1),
        "attn/attn_vec_einsum/w": output.reshape(config.num_layers, config.heads, config.head_dim, -1),
        "mlp/gating_einsum/w": np.stack(
            [stacked(f"mlp.{part}_proj.linear.weight") for part in ("gate", "up")], 1
        ),
        "mlp/linear/w": stacked("mlp.down_proj.linear.weight").swapaxes(1, 2),
        "attn/query_norm/scale": stacked("self_attn.q_norm.weight"),
        "attn/key_norm/scale": stacked("self_attn.k_norm.weight"),
        "pre_attention_norm/scale": stacked("input_layernorm.weight"),
        "post_attention_norm/scale": stacked("post_attention_layernorm.weight"),
        "pre_ffw_norm/scale": stacked("pre_feedforward_layernorm.weight"),
        "post_ffw_norm/scale": stacked("post_feedforward_layernorm.weight"),
    }
    clamped = {
        "attn/q_einsum": "self_attn.q",
        "attn/kv_einsum": "self_attn.k",
        "attn/attn_vec_einsum": "self_attn.o",
    }
    clamped |= {"mlp/gating_einsum": "mlp.gate", "mlp/linear": "mlp.down"}
    for path, name in clamped.items() if config.clamps else ():
        for bound in ("input_min", "input_max", "output_min", "output_max"):
            block[f"{path}/clip_{bound}"] = stacked(f"{name}_proj.{bound}")
    own = {f"transformer/stacked_layers/block/{path}": each for path, each in block.items()}
    own["entry/input_projection/w"] = hf["patch_embedder.input_proj.weight"].T
    own["entry/pos_emb"] = hf["patch_embedder.position_embedding_table"].swapaxes(0, 1)
    if config.standardises:
        own |= {"standardize/bias": hf["std_bias"], "standardize/scale": hf["std_scale"]}
    projection = {"embedder/mm_input_projection/w": hf["embedding_projection.weight"].T}
    return {f"vision_encoder/{path}": each for path, each in own.items()} | projection
