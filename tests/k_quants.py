"""Random blocks of the types that Python cannot quantise to, and a tiny Gemma that mixes all of them."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quant

from tests.gemma_engine.loading.writers import LAYERS, write_gguf

# Where each type has its scale, in bytes. With a minimum after it, what that is in scales.
SCALES = {
    Quant.Q4_K: (0, 7.5),
    Quant.Q5_K: (0, 15.5),
    Quant.Q6_K: (208, None),
    Quant.Q5_0: (0, None),
    Quant.Q4_1: (0, -7.5),
    Quant.Q5_1: (0, -15.5),
    Quant.IQ4_NL: (0, None),
    Quant.IQ4_XS: (0, None),
    Quant.Q3_K: (108, None),
    Quant.IQ3_S: (0, None),
}
KINDS = (*SCALES, Quant.MXFP4)
WIDTH, VOCAB = 256, 512


def random_blocks(kind, rows, columns, seed=0):
    """uint8 [rows, bytes], of weights that keep a product near the size of its input."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (rows, columns // weights, size), np.uint8)
    if kind == Quant.MXFP4:  # its values are about 6, and its scale is a power of two
        blocks[..., 0] = 128 - round(np.log2(6 * columns**0.5)) + random.integers(-1, 1, blocks.shape[:2])
        return blocks.reshape(rows, -1)
    halves = unit_scales(kind, blocks)
    blocks = blocks.reshape(rows, -1)
    halves *= (
        random.uniform(0.5, 1.5, (*halves.shape[:2], 1)) / gguf.dequantize(blocks, kind).std() / columns**0.5
    )
    return blocks


def unit_scales(kind, blocks):
    """Sets the float16 fields of [rows, blocks, bytes] for a scale of 1, and gives a view of them."""
    start, minimum = SCALES.get(kind, (0, None))
    fields = [1] if minimum is None else [1, minimum]
    halves = blocks[..., start : start + 2 * len(fields)].view(np.float16)
    halves[...] = fields
    return halves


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
            kind = Quant.Q4_K if name == "attn_output" else kinds[(layer // 3 * 5 + index) % len(kinds)]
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
