"""The tiny Gemma models with whole vision towers, and the chats that tests/goldens/images.json answers."""

import json

import numpy as np

from tests.conversions import hf_tensors
from tests.pictures import blobs
from tests.tiny_models import write_bf16_safetensors, write_tiny_model

_GEMMA4 = {"num_hidden_layers": 2, "patch_size": 4, "position_embedding_size": 420, "intermediate_size": 72}
# Heads of 72 and the other odd sizes are those that must be padded.
TOWERS = {
    "gemma-27b-like": {
        "model_type": "siglip_vision_model",
        **{"num_hidden_layers": 3, "hidden_size": 288, "intermediate_size": 72, "num_attention_heads": 4},
        **{"image_size": 72, "patch_size": 3, "vision_use_head": False, "layer_norm_eps": 1e-6},
    },
    "gemma-e2b-like": _GEMMA4
    | {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    | {"use_clipped_linears": True},
    "gemma-26b-like": _GEMMA4
    | {"hidden_size": 96, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 72}
    | {"standardize": True},
    "gemma-12b-like": {"patch_size": 8, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 140}
    | {"model_patch_size": 24},
}
GEMMA3_TOKENS = 36  # more than the window
MARKER_IDS = 500, 501, 502
SOFT_ID = MARKER_IDS[1]


def chats():
    """By name: the detail, and each message's texts and images, the user's and the assistant's in turn."""
    wide, tall, small = blobs(0, 700, 300), blobs(1, 90, 133), blobs(2, 31, 30)
    return {
        "one": ("auto", [[tall, " What is it? "]]),
        "three": ("low", [["Look:\n", wide, "and", tall], ["I see."], [small, "Which is the odd one out?"]]),
        "detailed": ("high", [["Read this.", wide]]),
    }


def write_seeing_model(name, folder):
    write_tiny_model(name, folder, is_soft=True)  # a sharp decoder would magnify the tower's rounding
    config, tower = json.loads((folder / "config.json").read_text()), TOWERS[name]
    random = np.random.RandomState(list(TOWERS).index(name))
    tensors = {
        key: each for key, each in hf_tensors(folder).items() if "vision" not in key and "audio" not in key
    }
    if name == "gemma-26b-like":
        config = {
            "architectures": ["Gemma4ForConditionalGeneration"],
            "model_type": "gemma4",
            "text_config": {key: each for key, each in config.items() if key != "architectures"}
            | {"use_bidirectional_attention": "vision"},
        }
        tensors = {key.replace("model.", "model.language_model."): each for key, each in tensors.items()}
    if name == "gemma-27b-like":
        markers = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
        keys, make = ("boi_token_index", "image_token_index", "eoi_token_index"), _siglip
        config["mm_tokens_per_image"] = GEMMA3_TOKENS
    else:
        markers, keys = (
            ("<|image>", "<|image|>", "<image|>"),
            ("boi_token_id", "image_token_id", "eoi_token_id"),
        )
        make = _embedder if name == "gemma-12b-like" else _gemma4_tower
        config["audio_config"] = {"audio_embed_dim": 8} if make is _embedder else None  # llama.cpp insists
    config |= {"vision_config": tower, **dict(zip(keys, MARKER_IDS, strict=True))}
    tensors |= make(tower, config["text_config"]["hidden_size"], Noise(random))
    write_bf16_safetensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))
    add_markers(folder, dict(zip(MARKER_IDS, markers, strict=True)))
    return folder


def add_markers(folder, markers):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    pieces = {token: piece for piece, token in tokenizer["model"]["vocab"].items()}
    for token, marker in markers.items():
        pieces[token] = marker
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": token, "content": marker})
    tokenizer["model"]["vocab"] = {piece: token for token, piece in pieces.items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


class Noise:
    def __init__(self, random):
        self.normal, self.uniform = random.normal, random.uniform

    def matrix(self, *shape):
        return self.normal(0, np.prod(shape[1:]) ** -0.5, shape).round(4)  # none too small for float16

    def gain(self, size):
        return self.uniform(0.5, 1.5, size)

    def biased(self, name, *shape):
        weight = self.matrix(*shape) if shape[1:] else self.gain(shape)
        return {f"{name}.weight": weight, f"{name}.bias": self.normal(0, 0.3, shape[0])}


def _siglip(config, text_width, noise):
    width, ffn, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    tower = noise.biased("embeddings.patch_embedding", width, 3, patch, patch) | noise.biased(
        "post_layernorm", width
    )
    tower["embeddings.position_embedding.weight"] = noise.normal(
        0, 0.5, ((config["image_size"] // patch) ** 2, width)
    )
    shapes = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
    shapes |= {
        "mlp.fc1": (ffn, width),
        "mlp.fc2": (width, ffn),
        "layer_norm1": (width,),
        "layer_norm2": (width,),
    }
    for layer in range(config["num_hidden_layers"]):
        for part, shape in shapes.items():
            tower |= noise.biased(f"encoder.layers.{layer}.{part}", *shape)
        tower[f"encoder.layers.{layer}.self_attn.q_proj.weight"] *= 3  # or every patch would see the mean
    return {f"vision_tower.vision_model.{name}": each for name, each in tower.items()} | {
        "multi_modal_projector.mm_input_projection_weight": 2 * noise.matrix(text_width, width).T,
        "multi_modal_projector.mm_soft_emb_norm.weight": noise.gain(width) - 1,
    }


def _gemma4_tower(config, text_width, noise):
    width, ffn, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads = config["num_attention_heads"] * head
    tower = {
        "patch_embedder.input_proj.weight": noise.matrix(width, 3 * config["patch_size"] ** 2),
        "patch_embedder.position_embedding_table": noise.normal(
            0, 0.3, (2, config["position_embedding_size"], width)
        ),
    }
    if config.get("standardize"):
        tower |= {"std_bias": noise.normal(0, 3, width), "std_scale": noise.gain(width)}
    shapes = {f"self_attn.{part}_proj": (heads, width) for part in "qkv"} | {
        "self_attn.o_proj": (width, heads)
    }
    shapes |= {"mlp.gate_proj": (ffn, width), "mlp.up_proj": (ffn, width), "mlp.down_proj": (width, ffn)}
    for layer in range(config["num_hidden_layers"]):
        own = {f"{part}.linear.weight": noise.matrix(*shape) for part, shape in shapes.items()}
        own |= {f"self_attn.{part}_norm.weight": noise.gain(head) * (9 / head) ** 0.25 for part in "qk"}
        for norm in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            own[f"{norm}_layernorm.weight"] = noise.gain(width)
        for part in shapes if config.get("use_clipped_linears") else ():
            for side in ("input", "output"):
                low, high = noise.uniform(0.5, 2, 2)
                own |= {f"{part}.{side}_min": np.array(-low), f"{part}.{side}_max": np.array(high)}
            own["mlp.down_proj.input_max"] = np.array(np.inf)
        for joined, first in {
            "v_proj": "k_proj",
            "up_proj": "gate_proj",
        }.items():  # as one matrix in training
            own |= {
                name.replace(first, joined): each
                for name, each in own.items()
                if first in name and not each.ndim
            }
        tower |= {f"encoder.layers.{layer}.{name}": each for name, each in own.items()}
    projection = {"model.embed_vision.embedding_projection.weight": 2 * noise.matrix(text_width, width)}
    return {f"model.vision_tower.{name}": each for name, each in tower.items()} | projection


def _embedder(config, text_width, noise):
    width, pixels = config["mm_embed_dim"], 27 * config["patch_size"] ** 2
    own = noise.biased("patch_ln1", pixels) | noise.biased("patch_dense", width, pixels)
    own |= noise.biased("patch_ln2", width) | noise.biased("pos_norm", width)
    own["pos_embedding"] = noise.normal(0, 0.5, (config["mm_posemb_size"], 2, width))
    projection = {"model.embed_vision.embedding_projection.weight": 2 * noise.matrix(text_width, width)}
    projection["model.embed_audio.embedding_projection.weight"] = noise.matrix(text_width, 8)
    return {f"model.vision_embedder.{name}": each for name, each in own.items()} | projection
