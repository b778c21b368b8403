"""The five sizes of Gemma 3, and what they share that their files leave unsaid."""

from gemma_engine.spec import ModelConfig, Rope, Sampling

GEMMA_VOCAB = 262_144
GEMMA_STOP_TOKENS = frozenset({1, 106})  # <eos>, <end_of_turn>
GEMMA_SAMPLING = Sampling(temperature=1.0, top_k=64, top_p=0.95)
GEMMA_PATTERN = 6  # every sixth layer is global
GEMMA_LOCAL_ROPE = Rope(10_000.0)
GEMMA_GLOBAL_ROPE = Rope(1_000_000.0)


def gemma_vocab(embedding_rows: int) -> int:
    """Multimodal checkpoints have 64 more rows than tokens. They are random, so they must never be drawn."""
    return GEMMA_VOCAB if embedding_rows == GEMMA_VOCAB + 64 else embedding_rows


def local_layers(layers: int, pattern: int) -> tuple[int, ...]:
    return tuple(layer for layer in range(layers) if (layer + 1) % pattern)


def _gemma(
    layers: int, width: int, ffn_width: int, heads: int, kv_heads: int, head_dim: int = 256, *, long: bool
) -> ModelConfig:
    return ModelConfig(
        family="gemma3",
        vocab_size=GEMMA_VOCAB,
        layers=layers,
        width=width,
        ffn_width=ffn_width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=131_072 if long else 32_768,
        query_scale=gemma_query_scale(layers, width, heads, head_dim),
        rope=Rope(GEMMA_GLOBAL_ROPE.base, (8.0,)) if long else GEMMA_GLOBAL_ROPE,
        embedding_scale=width**0.5,
        activation="gelu",
        qk_norm=True,
        post_norms=True,
        local_layers=local_layers(layers, GEMMA_PATTERN),
        window=1024 if long else 512,
        local_rope=GEMMA_LOCAL_ROPE,
    )


def gemma_query_scale(layers: int, width: int, heads: int, head_dim: int) -> float:
    """27b, known by its 62 layers, is the one size that does not scale queries by its head size."""
    return (width / heads if layers == 62 else head_dim) ** -0.5


GEMMA_SIZES: dict[str, ModelConfig] = {
    "270m": _gemma(18, 640, 2048, 4, 1, long=False),
    "1b": _gemma(26, 1152, 6912, 4, 1, long=False),
    "4b": _gemma(34, 2560, 10240, 8, 4, long=True),
    "12b": _gemma(48, 3840, 15360, 16, 8, long=True),
    "27b": _gemma(62, 5376, 21504, 32, 16, 128, long=True),
}
