"""How far the engine's logprobs may be from a tiny model's golden, in nats."""

from typing import NamedTuple


class Bounds(NamedTuple):
    mean: float
    worst: float


# Their goldens have a float32 cache, against which float16 costs a mean of 0.0007 to 0.0012.
USUAL_BOUNDS = Bounds(0.0015, 0.006)
# Their goldens have a float16 cache. What is left comes from keys that a last bit rounds the other way, so it
# differs by CPU. Beside each is the most that was measured, on any kernels.
GEMMA4_BOUNDS = {
    "gemma-e2b-like": Bounds(0.003, 0.04),  # 0.0015 and 0.015; transformers' own last bits give up to 0.03
    "gemma-12b-like": Bounds(0.0003, 0.004),  # 0.00013 and 0.0015
    "gemma-26b-like": Bounds(0.001, 0.01),  # 0.0005 and 0.0043
}
