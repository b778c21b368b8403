"""The model again, in float32 NumPy with no cache, no batch and no code of the decoder's."""

from dataclasses import dataclass

import numpy as np

from gemma_engine.diagnosis.matrices import Matrices
from gemma_engine.spec import ModelConfig


@dataclass(frozen=True)
class Oracle:
    """Given packed matrices it rounds what the kernels round, so that only a fault is left to differ."""

    config: ModelConfig
    matrices: Matrices
    gains: dict[str, np.ndarray]

    def embed(self, tokens: list[int]) -> np.ndarray:
        table = self.matrices("embedding", 0)
        rows = {token: table.read(slice(token // 16 * 16, token + 1))[-1] for token in set(tokens)}
        return np.stack([rows[token] for token in tokens]) * np.float32(self.config.embedding_scale)

    def block(self, x: np.ndarray, layer: int) -> np.ndarray:
        attended = self._attend(self._norm(x, "attention_norm", layer), layer)
        x = x + self._norm(self._linear(attended, "attention_out", layer), "post_attention_norm", layer)
        normed = self._norm(x, "ffn_norm", layer)
        gate, up = self._linear(normed, "gate", layer), self._linear(normed, "up", layer)
        inner = (
            0.7978845608 * (gate + 0.044715 * gate * gate * gate)
            if self.config.activation == "gelu"
            else gate / 2
        )
        update = self._linear(gate / 2 * (1 + np.tanh(inner)) * up, "down", layer)
        return x + self._norm(update, "post_ffn_norm", layer)

    def logits(self, x: np.ndarray) -> np.ndarray:
        return self._linear(
            self._norm(x, "final_norm", 0), "embedding" if self.config.tied_head else "head", 0
        )

    def _attend(self, x: np.ndarray, layer: int) -> np.ndarray:
        config, is_local = self.config, layer in self.config.local_layers
        rope = config.local_rope if is_local and config.local_rope else config.rope
        frequencies = 1 / rope.base ** np.linspace(0, 1, config.head_dim // 2, endpoint=False) / rope.divisors
        angles = np.arange(len(x), dtype=np.float32)[:, None] * frequencies.astype(np.float32)

        def heads(role: str) -> np.ndarray:
            return self._linear(x, role, layer).reshape(len(x), -1, config.head_dim).swapaxes(0, 1)

        def turned(role: str) -> np.ndarray:
            real, imaginary = np.split(self._norm(heads(role), f"{role}_norm", layer), 2, axis=-1)
            pairs = (real + 1j * imaginary) * np.exp(1j * angles)
            return np.concatenate([pairs.real, pairs.imag], axis=-1)

        queries, keys, values = turned("query"), turned("key"), heads("value")
        if self.matrices("key", layer).precision:
            keys, values = (part.astype(np.float16).astype(np.float32) for part in (keys, values))
        distance = np.subtract.outer(range(len(x)), range(len(x)))
        visible = (distance >= 0) & (distance < (config.window if is_local else len(x)))
        outputs = []
        for head, query in enumerate(queries):
            shared = head * config.kv_heads // config.heads
            scores = np.where(visible, query @ keys[shared].T * config.query_scale, -np.inf)
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            outputs.append(weights @ values[shared] / weights.sum(axis=1, keepdims=True))
        return np.concatenate(outputs, axis=1)

    def _linear(self, x: np.ndarray, role: str, layer: int) -> np.ndarray:
        matrix = self.matrices(role, layer)
        if matrix.precision in ("q8", "q4"):
            blocks = x.reshape(-1, 32)
            steps = np.abs(blocks).max(axis=1, keepdims=True).clip(1e-30) / 127
            x = (np.round(blocks / steps) * steps).reshape(x.shape)
        return np.concatenate([x @ part.T for part in matrix.parts()], axis=1)

    def _norm(self, x: np.ndarray, name: str, layer: int) -> np.ndarray:
        if name not in self.gains:
            return x
        return (
            x
            / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.config.norm_eps)
            * self.gains[name][layer]
        )
