"""The tiny models as embedding models, in the folders of sentence-transformers and in GGUF.

tests/goldens/embeddings.json holds what that library computes: after any change here, write it again.
"""

import json

import gguf
import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

from tests.tiny_models import write_tiny_model

PROMPTS = {"query": "task: search result | query: ", "document": "title: none | text: "}
TEXTS = ("a", "Which planet is red?", "naïve 東京, " * 9, "Mars is red because its soil has rusted. " * 6)
# Each one's decoder, its pooling, its dense layers' widths and activation, and the token after a text.
EMBEDDERS = {
    "embedding-gemma": ("gemma-27b-like", "mean_tokens", (160, 96), "linear.Identity", "<eos>"),
    "last-token": ("qwen3", "lasttoken", (), "", "<|endoftext|>"),
    "causal-mean": ("llama3", "mean_tokens", (50,), "activation.Tanh", None),
    "in-a-chat": ("llama3", "lasttoken", (), "", None),
}


def write_tiny_embedder(name, folder):
    decoder, pooling, widths, activation, end = EMBEDDERS[name]
    config = json.loads((write_tiny_model(decoder, folder) / "config.json").read_text())
    if name == "embedding-gemma":
        config = config["text_config"] | {
            "use_bidirectional_attention": True,
            "architectures": ["Gemma3TextModel"],
        }
        config |= {"query_pre_attn_scalar": 32, "rope_scaling": None}
    stored = load_file(folder / "model.safetensors")
    own = {
        key.rpartition("model.")[2]: each
        for key, each in stored.items()
        if key.startswith(("model.", "language_model."))
    }
    save_file(own, folder / "model.safetensors", {"format": "pt"})

    width, kinds = config["hidden_size"], ["Transformer", "Pooling", *["Dense"] * len(widths), "Normalize"]
    text = {"method": "forward", "method_output_name": "last_hidden_state"}
    chat = {
        "modality_config": {"text": text, "message": text | {"format": "flat"}},
        "module_output_name": "token_embeddings",
    }
    files = {
        "config.json": config,
        "tokenizer.json": _tokenizer(folder, end),
        "tokenizer_config.json": json.loads((folder / "tokenizer_config.json").read_text())
        | {"tokenizer_class": "TokenizersBackend", "pad_token": "<0x00>"},
        "sentence_bert_config.json": {"max_seq_length": 400} | (chat if name == "in-a-chat" else {}),
        "config_sentence_transformers.json": {"prompts": PROMPTS},
        "modules.json": [
            {
                "idx": i,
                "name": str(i),
                "path": f"{i}_{kind}" if i else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for i, kind in enumerate(kinds)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": width, "pooling_mode_mean_tokens": False}
        | {f"pooling_mode_{pooling}": True},
    }
    random = np.random.RandomState(0)
    for index, (inputs, outputs) in enumerate(zip((width, *widths), widths, strict=False), 2):
        has_bias, sizes = "Tanh" in activation, {"in_features": inputs, "out_features": outputs}
        files[f"{index}_Dense/config.json"] = sizes | {
            "bias": has_bias,
            "activation_function": f"torch.nn.modules.{activation}",
        }
        tensors = {"linear.weight": random.standard_normal((outputs, inputs)) / np.sqrt(inputs)}
        tensors |= {"linear.bias": random.standard_normal(outputs) / 4} if has_bias else {}
        (folder / f"{index}_Dense").mkdir()
        save_file(
            {key: np.float32(each) for key, each in tensors.items()},
            folder / f"{index}_Dense/model.safetensors",
        )
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    return folder


def _tokenizer(folder, end):
    """With a space and a merge, as a GGUF file's needs."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    pieces = [*list(tokenizer["model"]["vocab"])[:-4], "\u2581", "t", "h", "th"]
    tokenizer["model"] |= {"vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": [["t", "h"]]}
    tokenizer["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
    if end:
        bare = {
            "type": "TemplateProcessing",
            "single": [{"Sequence": {"id": "A", "type_id": 0}}],
            "special_tokens": {},
        }
        processor = tokenizer.setdefault(
            "post_processor", bare | {"pair": [{"Sequence": {"id": each, "type_id": 0}} for each in "AB"]}
        )
        processor["single"].append({"SpecialToken": {"id": end, "type_id": 0}})
        processor["special_tokens"][end] = {"id": end, "ids": [pieces.index(end)], "tokens": [end]}
    return tokenizer


def write_embedding_gemma_gguf(folder, path, architecture="gemma-embedding", dense=("dense_2", "dense_3")):
    """With the keys that llama.cpp's converter writes. Ollama has other names for these arguments."""
    config, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(path, architecture)
    for key, value in {
        "block_count": config["num_hidden_layers"],
        "context_length": 400,
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.sliding_window": config["sliding_window"],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "pooling_type": 1,
    }.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    pieces = list(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(pieces)
    writer.add_token_types(
        [6 if each.startswith("<0x") else 3 if each.startswith("<") else 1 for each in pieces]
    )
    writer.add_token_merges(["t h"])
    writer.add_eos_token_id(1)
    writer.add_add_eos_token(True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA_EMBEDDING, config["num_hidden_layers"])
    for name, values in load_file(folder / "model.safetensors").items():
        assert values.dtype == bfloat16
        writer.add_tensor(
            names.get_name(name, try_suffixes=[".weight"]), np.float32(values) + (values.ndim == 1)
        )
    for index, name in enumerate(dense, 2):
        writer.add_tensor(
            f"{name}.weight", load_file(folder / f"{index}_Dense/model.safetensors")["linear.weight"]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    return path
