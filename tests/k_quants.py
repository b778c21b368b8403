"""Random blocks of the types that Python cannot quantise to, and a tiny Gemma that mixes all of them."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quant

from tests.gemma_engine.loading.writers import LAYERS, write_gguf

KINDS = (Quant.Q4_K, Quant.Q5_K, Quant.Q6_K, Quant.Q5_0)
WIDTH, VOCAB = 256, 512


def random_blocks(kind, rows, columns, seed=0):
    """uint8 [rows, bytes], of weights that keep a product near the size of its input."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (rows, columns // weights, size), np.uint8)
    where = slice(-1, None) if kind == Quant.Q6_K else slice(2 if weights == 256 else 1)  # scale and minimum
    halves = blocks.view(np.float16)[..., where]
    halves[...] = np.array([1, 15.5 if kind == Quant.Q5_K else 7.5])[: halves.shape[-1]]
    blocks = blocks.reshape(rows, -1)
    halves *= (
        random.uniform(0.5, 1.5, (*halves.shape[:2], 1)) / gguf.dequantize(blocks, kind).std() / columns**0.5
    )
    return blocks


def write_mixed_gguf(path, expanded=False):
    """Types differ between layers, and within a layer's fused matrices. `expanded` saves float32 instead."""
    shapes = dict.fromkeys(("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"), WIDTH)
    shapes |= {"attn_k": 64, "attn_v": 64}
    norms = dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), WIDTH)
    norms |= {"attn_q_norm": 32, "attn_k_norm": 32}
    kinds = (*KINDS, Quant.Q8_0, Quant.Q4_0)
    signs = np.random.default_rng(0).choice(np.array([-2, 2], np.float32), WIDTH)
    raw = {
        "token_embd.weight": (random_blocks(Quant.Q6_K, VOCAB, WIDTH), Quant.Q6_K),
        "output_norm.weight": (signs, Quant.F32),
    }
    for layer in range(LAYERS):
        for index, (name, rows) in enumerate(shapes.items()):
            kind = Quant.Q4_K if name == "attn_output" else kinds[(layer // 3 * 2 + index) % len(kinds)]
            raw[f"blk.{layer}.{name}.weight"] = random_blocks(kind, rows, WIDTH, len(raw)), kind
        raw |= {
            f"blk.{layer}.{name}.weight": (np.ones(n, np.float32), Quant.F32) for name, n in norms.items()
        }
    if expanded:
        raw = {name: (gguf.dequantize(*tensor), Quant.F32) for name, tensor in raw.items()}

    specials = ["<unk>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [f"\u2581{number}" for number in range(VOCAB - len(pieces))]
    keys = {
        "gemma3.embedding_length": WIDTH,
        "gemma3.attention.head_count": WIDTH // 32,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": pieces + words,
        "tokenizer.ggml.scores": [0.0] * VOCAB,
        "tokenizer.ggml.token_type": [2, 3, 3, 3, 3] + [6] * 256 + [1] * len(words),
        "tokenizer.ggml.bos_token_id": 2,
        "tokenizer.ggml.add_space_prefix": False,
    }
    return write_gguf(path, keys=keys, raw=raw)
