"""How far the engine's logprobs may be from a tiny model's golden, in nats."""

from typing import NamedTuple


class Bounds(NamedTuple):
    mean: float
    worst: float


# With bf16 dots off. What is left comes from the rounding in attention: a mean of 0.0002 to 0.0004.
USUAL_BOUNDS = Bounds(0.0006, 0.004)
# Their attention is sharp, which magnifies it. Beside each is what was measured.
GEMMA4_BOUNDS = {
    "gemma-e2b-like": Bounds(0.003, 0.04),  # 0.0019 and 0.016; transformers' own last bits give up to 0.03
    "gemma-12b-like": Bounds(0.0006, 0.004),  # 0.0004 and 0.0021
    "gemma-26b-like": Bounds(0.0012, 0.01),  # 0.0008 and 0.0052
}
