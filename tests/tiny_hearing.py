"""The tiny Gemma 4 models with audio towers too, and the chats that tests/goldens/audio.json answers."""

import json

import numpy as np

from tests.conversions import hf_tensors
from tests.recordings import speech
from tests.tiny_models import write_bf16_safetensors
from tests.tiny_towers import Noise, add_markers, write_seeing_model

CONFORMER, PROJECTOR = HEARING_MODELS = "gemma-e2b-like", "gemma-12b-like"
AUDIO_MARKERS = {503: "<|audio>", 504: "<|audio|>", 505: "<audio|>"}
# In samples. The projector gains a token after 32,000 and the conformer after 32,160. Then come its next
# three frames, and the shortest and the longest clip.
LENGTHS = (32_000, 32_001, 32_160, 32_161, 32_321, 32_481, 32_641, 1600, 480_000)

_TOWER = {"num_hidden_layers": 3, "hidden_size": 64, "num_attention_heads": 2, "output_proj_dims": 160}


def chats():
    """By name: the texts and clips of a user's message."""
    return {str(length): ["Write this down.", speech(length)] for length in LENGTHS} | {
        "two": [speech(50_000), "and", speech(11_111, start=40_000), "Which is louder?"]
    }


def write_hearing_model(name, folder):
    write_seeing_model(name, folder)
    config = json.loads((folder / "config.json").read_text())
    config |= dict(zip(("boa_token_id", "audio_token_id", "eoa_token_index"), AUDIO_MARKERS, strict=True))
    config["audio_config"] = _TOWER if name == CONFORMER else {"audio_embed_dim": 640}
    config["text_config"]["max_position_embeddings"] = 2048  # for 30 s, and the words that ask for its text
    (folder / "config.json").write_text(json.dumps(config))

    noise = Noise(np.random.RandomState(7))
    tensors = hf_tensors(folder) | (_conformer(noise) if name == CONFORMER else {})
    shape = config["text_config"]["hidden_size"], _TOWER["output_proj_dims"] if name == CONFORMER else 640
    tensors["model.embed_audio.embedding_projection.weight"] = 2 * noise.matrix(*shape)
    write_bf16_safetensors(folder / "model.safetensors", tensors)
    add_markers(folder, AUDIO_MARKERS)
    return folder


def _conformer(noise):
    width = _TOWER["hidden_size"]
    front = {
        "layer0.conv.weight": noise.matrix(128, 1, 3, 3),
        "layer0.norm.weight": noise.gain(128),
        "layer1.conv.weight": noise.matrix(32, 128, 3, 3),
        "layer1.norm.weight": noise.gain(32),
        "input_proj_linear.weight": noise.matrix(width, 32 * 32),
    }
    tower = {f"subsample_conv_projection.{name}": each for name, each in front.items()}
    tower |= noise.biased("output_proj", _TOWER["output_proj_dims"], width)
    for layer in range(_TOWER["num_hidden_layers"]):
        tower |= {f"layers.{layer}.{name}": each for name, each in _layer(noise, width).items()}
    return {f"model.audio_tower.{name}": each for name, each in tower.items()}


def _layer(noise, width):
    shapes = {f"self_attn.{part}": (width, width) for part in ("q_proj", "k_proj", "v_proj", "post")}
    shapes |= {"lconv1d.linear_start": (2 * width, width), "lconv1d.linear_end": (width, width)}
    norms = ["norm_pre_attn", "norm_post_attn", "norm_out", "lconv1d.pre_layer_norm", "lconv1d.conv_norm"]
    for part in ("feed_forward1", "feed_forward2"):
        shapes |= {f"{part}.ffw_layer_1": (4 * width, width), f"{part}.ffw_layer_2": (width, 4 * width)}
        norms += f"{part}.pre_layer_norm", f"{part}.post_layer_norm"
    own = {f"{norm}.weight": noise.gain(width) for norm in norms}
    for part, shape in shapes.items():
        own[f"{part}.linear.weight"] = noise.matrix(*shape)
        for side in ("input", "output"):
            low, high = noise.uniform(1, 2.5, 2)
            own |= {f"{part}.{side}_min": np.array(-low), f"{part}.{side}_max": np.array(high)}
    return own | {
        "self_attn.relative_k_proj.weight": noise.matrix(width, width),
        "self_attn.per_dim_scale": noise.normal(0, 1, width // _TOWER["num_attention_heads"]),
        "lconv1d.depthwise_conv1d.weight": noise.matrix(width, 1, 5),
    }
