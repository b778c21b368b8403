"""Small random models in Hugging Face's layout, each with the features that a small real model lacks.

tests/goldens holds what transformers computes from them: after any change here, write those again.
"""

import copy
import json
from itertools import product
from pathlib import Path
from string import ascii_lowercase

import numpy as np

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)
LLAMA3_CHAT = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
)

CONFIGS = {
    # Like the real file, this leaves out what equals the class's defaults: pattern, RoPE bases, eps.
    "gemma-27b-like": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "eos_token_id": [1, 106],
        "mm_tokens_per_image": 4,
        "text_config": {
            "model_type": "gemma3_text",
            "vocab_size": 512,
            "num_hidden_layers": 13,
            "hidden_size": 96,
            "intermediate_size": 160,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "query_pre_attn_scalar": 24,
            "sliding_window": 32,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "max_position_embeddings": 1024,
        },
        "vision_config": {
            "model_type": "siglip_vision_model",
            "num_hidden_layers": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_attention_heads": 1,
            "image_size": 8,
            "patch_size": 4,
            "vision_use_head": False,
        },
    },
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": 512,
        "num_hidden_layers": 4,
        "hidden_size": 128,
        "intermediate_size": 224,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "rope_scaling": None,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 2,
    },
    # Its RoPE has wavelengths below 16, between 16 and 64, and above: all three of Llama 3's bands.
    "llama3": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 509,
        "num_hidden_layers": 3,
        "hidden_size": 192,
        "intermediate_size": 256,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
    },
    # Like the real files, this has no head_dim, and a window that is switched off.
    "qwen2.5": {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "vocab_size": 512,
        "num_hidden_layers": 3,
        "hidden_size": 224,
        "intermediate_size": 288,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "rope_theta": 1e6,
        "sliding_window": 32,
        "use_sliding_window": False,
        "max_window_layers": 1,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 2,
    },
}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
GEMMA4 = {
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "sliding_window": 32,
    "max_position_embeddings": 1024,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "moe_intermediate_size": None,
    "rms_norm_eps": 1e-6,
    "final_logit_softcapping": 6.0,  # low enough to matter
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 1e4},
        GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
CONFIGS |= {
    "gemma-e2b-like": {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": GEMMA4
        | {
            "model_type": "gemma4_text",
            "num_hidden_layers": 9,
            "layer_types": [LOCAL, LOCAL, GLOBAL] * 3,
            "global_head_dim": 64,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 512,
            "num_kv_shared_layers": 4,  # which read layers 2 and 4
            "use_double_wide_mlp": True,
        },
    },
    "gemma-12b-like": {
        "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        "model_type": "gemma4_unified",
        "text_config": GEMMA4
        | {
            "model_type": "gemma4_unified_text",
            "num_hidden_layers": 3,
            "layer_types": [LOCAL, LOCAL, GLOBAL],
            "global_head_dim": 64,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
        },
    },
    # As transformers saves a fine-tune: the text model alone, with its global layers' sizes listed.
    "gemma-26b-like": GEMMA4
    | {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": [LOCAL, GLOBAL] * 2,
        "per_layer_config": {layer: {"head_dim": 64, "num_key_value_heads": 1} for layer in "13"},
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma-e2b-like-assistant": {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": 96,
        "text_config": GEMMA4
        | {
            "model_type": "gemma4_text",
            "hidden_size": 64,
            "num_attention_heads": 2,
            "num_hidden_layers": 3,
            "num_kv_shared_layers": 3,
            "layer_types": [LOCAL, LOCAL, GLOBAL],
            "global_head_dim": 64,
            "vocab_size_per_layer_input": 0,
            "final_logit_softcapping": None,
        },
    },
}
GEMMA4_MODELS = ("gemma-e2b-like", "gemma-12b-like", "gemma-26b-like")
ASSISTANT = "gemma-e2b-like-assistant"
BANNED = [400, 401]  # by the 12B
SPECIAL_TOKENS = {
    "gemma-27b-like": {
        0: "<pad>",
        1: "<eos>",
        2: "<bos>",
        3: "<unk>",
        105: "<start_of_turn>",
        106: "<end_of_turn>",
    },
    "qwen3": {0: "<|endoftext|>", 1: "<|im_start|>", 2: "<|im_end|>"},
    "llama3": {0: "<|begin_of_text|>", 1: "<|eot_id|>", 2: "<|start_header_id|>", 3: "<|end_header_id|>"},
}
TOKENIZER_CONFIGS = {
    "gemma-27b-like": {"bos_token": "<bos>", "eos_token": "<eos>"},
    "qwen3": {"bos_token": None, "eos_token": "<|im_end|>", "chat_template": CHATML},
    "llama3": {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>", "chat_template": LLAMA3_CHAT},
}
SPECIAL_TOKENS["qwen2.5"], TOKENIZER_CONFIGS["qwen2.5"] = SPECIAL_TOKENS["qwen3"], TOKENIZER_CONFIGS["qwen3"]
for each in (*GEMMA4_MODELS, ASSISTANT):
    SPECIAL_TOKENS[each] = {
        **dict(enumerate(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"])),
        **dict(enumerate(["<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>"], 46)),
        **{50: "<|tool_response>", 51: "<tool_response|>", 52: '<|"|>', 98: "<|think|>"},
        **{100: "<|channel>", 101: "<channel|>", 105: "<|turn>", 106: "<turn|>"},
    }
    TOKENIZER_CONFIGS[each] = TOKENIZER_CONFIGS["gemma-27b-like"] | {"tokenizer_class": "TokenizersBackend"}
TINY_MODELS = tuple(name for name in CONFIGS if name != ASSISTANT)


def write_tiny_model(name, folder, vocab_size=None, is_soft=False):
    """Write the model into `folder`, which is made if need be, and return that folder.

    A larger `vocab_size` adds tokens that have no spelling.

    Gemma 4 does not scale its queries down, so with norm weights near 1 its attention is sharp. That
    magnifies faults, and rounding too. `is_soft` shrinks its queries, for tests in which much is rounded.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = copy.deepcopy(CONFIGS[name]) | {"torch_dtype": "bfloat16"}
    decoder = config.get("text_config", config)
    settings = TOKENIZER_CONFIGS[name]
    tokenizer = _tokenizer(decoder["vocab_size"], SPECIAL_TOKENS[name], settings["bos_token"])
    is_gemma4 = config["model_type"].startswith("gemma4")
    if is_gemma4:  # llama.cpp wants a merge
        pieces = [*list(tokenizer["model"]["vocab"])[:-4], "\u2581", "t", "h", "th"]
        tokenizer["model"] |= {"vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": [["t", "h"]]}
        tokenizer["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
    if name == "gemma-12b-like":
        (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": BANNED}))
    decoder["vocab_size"] = vocab_size or decoder["vocab_size"]
    for file, content in {"config": config, "tokenizer": tokenizer, "tokenizer_config": settings}.items():
        (folder / f"{file}.json").write_text(json.dumps(content, indent=1))

    # RandomState's stream is frozen across NumPy's releases; default_rng's is not.
    random = np.random.RandomState(list(CONFIGS).index(name))
    tensors = _gemma4_tensors(config, random, is_soft) if is_gemma4 else _decoder_tensors(decoder, random)
    if "vision_config" in config:
        tensors = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
        tensors |= _vision_tensors(config["vision_config"]["hidden_size"], decoder["hidden_size"], random)
    write_bf16_safetensors(folder / "model.safetensors", tensors)
    return folder


def _decoder_tensors(config, random):
    """Activations of about unit size everywhere, so that every part of the model shapes the result."""
    gemma = config["model_type"] == "gemma3_text"
    vocab, width, ffn = (config[k] for k in ("vocab_size", "hidden_size", "intermediate_size"))
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head

    def matrix(rows, columns, size=1.0):
        return random.standard_normal((rows, columns)) * size / np.sqrt(columns)

    def gain(length, signs=1):
        return signs * random.uniform(0.5, 1.5, length) - (1 if gemma else 0)

    # With a final gain of one sign, a tied head would only ever repeat the last token.
    final_gain = gain(width, signs=random.choice([-1, 1], width))
    tensors = {"model.embed_tokens.weight": matrix(vocab, width, 2), "model.norm.weight": final_gain}
    if not config.get("tie_word_embeddings", True):
        tensors["lm_head.weight"] = matrix(vocab, width, 2)
    for layer in range(config["num_hidden_layers"]):
        parts = {
            "self_attn.q_proj": matrix(queries, width, 1.5),
            "self_attn.k_proj": matrix(keys, width),
            "self_attn.v_proj": matrix(keys, width),
            "self_attn.o_proj": matrix(width, queries),
            "mlp.gate_proj": matrix(ffn, width),
            "mlp.up_proj": matrix(ffn, width),
            "mlp.down_proj": matrix(width, ffn),
            "input_layernorm": gain(width),
            "post_attention_layernorm": gain(width),
        }
        if config["model_type"] in ("gemma3_text", "qwen3"):
            parts |= {"self_attn.q_norm": gain(head), "self_attn.k_norm": gain(head)}
        if gemma:
            parts |= {"pre_feedforward_layernorm": gain(width), "post_feedforward_layernorm": gain(width)}
        tensors |= {f"model.layers.{layer}.{part}.weight": tensor for part, tensor in parts.items()}
        if config["model_type"] == "qwen2":
            for part, size in {"q": queries, "k": keys, "v": keys}.items():
                tensors[f"model.layers.{layer}.self_attn.{part}_proj.bias"] = random.normal(0, 0.3, size)
    return tensors


def _gemma4_tensors(outer, random, is_soft):
    config = outer.get("text_config", outer)
    vocab, width, depth = (config[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers"))
    own, target = config["hidden_size_per_layer_input"], outer.get("backbone_hidden_size")
    # Each of an assistant's guesses feeds the next: if it were sharp, rounding would move a logit by 0.1.
    is_soft = is_soft or bool(target)

    def matrix(*shape, size=1.0):
        return random.standard_normal(shape) * size / np.sqrt(shape[-1])

    def gain(length):
        return random.uniform(0.5, 1.5, length)

    weights = {
        "embed_tokens": matrix(vocab, width, size=2),
        "norm": gain(width) * random.choice([-1, 1], width),
    }
    others = {}
    if own:
        weights["embed_tokens_per_layer"] = matrix(vocab, depth * own, size=2)
        weights["per_layer_model_projection"] = matrix(depth * own, width, size=0.01)  # so that eps counts
        weights["per_layer_projection_norm"] = gain(own)
    for layer, kind in enumerate(config["layer_types"]):
        is_tied = kind == GLOBAL and config.get("attention_k_eq_v")
        is_shared = layer >= depth - config["num_kv_shared_layers"]
        head = 64 if kind == GLOBAL else 32
        queries, keys = config["num_attention_heads"] * head, (1 if is_tied else 2) * head
        ffn = config["intermediate_size"] * (2 if is_shared and config.get("use_double_wide_mlp") else 1)
        norms = [
            "input_layernorm",
            "post_attention_layernorm",
            "pre_feedforward_layernorm",
            "post_feedforward_layernorm",
        ]
        parts = {
            "self_attn.q_proj": matrix(queries, width),
            "self_attn.q_norm": gain(head) / (np.sqrt(head) if is_soft else 1),
            "self_attn.o_proj": matrix(width, queries),
            "mlp.gate_proj": matrix(ffn, width),
            "mlp.up_proj": matrix(ffn, width),
            "mlp.down_proj": matrix(width, ffn),
        }
        bare = {"layer_scalar": random.uniform(0.7, 1.1, 1)}
        if not target:  # the published files have these even for layers that share
            parts |= {"self_attn.k_proj": matrix(keys, width), "self_attn.k_norm": gain(head)}
            parts |= {} if is_tied else {"self_attn.v_proj": matrix(keys, width)}
        if own:
            parts |= {"per_layer_input_gate": matrix(own, width), "per_layer_projection": matrix(width, own)}
            norms += ["post_per_layer_input_norm"]
        if experts := config.get("num_experts"):
            parts["router.proj"] = matrix(experts, width, size=10)
            norms += [
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_1",
                "post_feedforward_layernorm_2",
            ]
            bare |= {
                "router.scale": gain(width),
                "router.per_expert_scale": gain(experts),
                "experts.gate_up_proj": matrix(experts, 2 * config["moe_intermediate_size"], width),
                "experts.down_proj": matrix(experts, width, config["moe_intermediate_size"]),
            }
        weights |= {
            f"layers.{layer}.{name}": each
            for name, each in (parts | {name: gain(width) for name in norms}).items()
        }
        others |= {f"layers.{layer}.{name}": each for name, each in bare.items()}

    is_wrapped = "Conditional" in outer["architectures"][0]
    named = {f"{name}.weight": each for name, each in weights.items()} | others
    tensors = {f"model.{'language_model.' * is_wrapped}{name}": each for name, each in named.items()}
    if is_wrapped:
        tensors |= {
            f"model.embed_{sense}.embedding_projection.weight": matrix(width, 8)
            for sense in ("vision", "audio")
        }
    if target:
        tensors |= {
            "pre_projection.weight": matrix(width, 2 * target),
            "post_projection.weight": matrix(target, width),
        }
    return tensors


def _vision_tensors(width, text_width, random):
    """A few of them, one named much like a decoder's, for a reader to pass over."""
    shapes = {
        "vision_tower.vision_model.embeddings.patch_embedding.weight": (width, 3, 4, 4),
        "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj.weight": (width, width),
        "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj.bias": (width,),
        "multi_modal_projector.mm_input_projection_weight": (width, text_width),
        "multi_modal_projector.mm_soft_emb_norm.weight": (width,),
    }
    return {name: random.standard_normal(shape) for name, shape in shapes.items()}


def write_bf16_safetensors(path, tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, tensor in tensors.items():
        upper_halves = (tensor.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        offsets = [len(data), len(data) + len(upper_halves)]
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets}
        data += upper_halves
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _tokenizer(size, specials, bos):
    """Text is encoded byte by byte. The ids left over are two-letter words, which only a model writes."""
    words = (f"\u2581{first}{second}" for first, second in product(ascii_lowercase, repeat=2))
    pieces = iter([*(f"<0x{byte:02X}>" for byte in range(256)), *words])
    vocab = {specials.get(token) or next(pieces): token for token in range(size)}
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spaces = {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": piece, "special": True, **exact} for token, piece in specials.items()
        ],
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
    }
    if bos:
        start = {"SpecialToken": {"id": bos, "type_id": 0}}
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, start, second],
            "special_tokens": {bos: {"id": bos, "ids": [vocab[bos]], "tokens": [bos]}},
        }
    return tokenizer
