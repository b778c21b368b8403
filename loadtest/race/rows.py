"""The workloads. In each, all clients send one request at the same moment."""

import random
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

SAMPLING = {"temperature": 1.0, "top_k": 64, "top_p": 0.95}

Q8_270M = "gemma-3-270m-q8_0.gguf"
Q4_270M = "gemma-3-270m-q4_0.gguf"
Q8_1B = "random-1b-q8_0.gguf"
K_SMOL, Q8_SMOL, BF16_SMOL = (f"smol-1.7b-{type}.gguf" for type in ("q4_k_m", "q8_0", "bf16"))
OPENVINO_INT8, OPENVINO_INT4 = (f"smol-1.7b-openvino-{type}" for type in ("int8", "int4"))
Q8_E2B = "random-e2b-q8_0.gguf"
Q8_EXPERTS = "random-26b-a4b-q8_0.gguf"
Q8_HYBRID = "random-qwen3.5-0.8b-q8_0.gguf"
# Bytes for each weight, its block's scales included.
Q4 = 18 / 32
Q6_K = 210 / 256
Q8 = 34 / 32
INT8 = 132 / 128
BF16 = 2
OTHER_TYPES = {
    **{"q4_1": 20 / 32, "q5_1": 24 / 32, "iq4_nl": 18 / 32, "iq4_xs": 136 / 256},
    **{"mxfp4": 17 / 32, "q3_k_s": 110 / 256, "iq3_s": 110 / 256},
}


class Model(NamedTuple):
    bos: int  # sent by the client, so that no server adds one and all see the same tokens
    ordinary_tokens: range
    layer_bytes: float  # this and the rest are for each weight
    head_bytes: float
    screened_head_bytes: float


GEMMA = (2, range(1_000, 250_000))
SMOL = (1, range(1_000, 49_000))
MODELS = {
    Q8_270M: Model(*GEMMA, Q8, Q8, Q4),
    Q4_270M: Model(*GEMMA, Q4, Q8, Q4),
    Q8_1B: Model(*GEMMA, Q8, Q8, Q4),
    Q8_E2B: Model(*GEMMA, Q8, Q8, Q4),
    Q8_EXPERTS: Model(*GEMMA, Q8, Q8, Q4),
    Q8_HYBRID: Model(151_643, range(1_000, 150_000), Q8, Q8, Q4),
    K_SMOL: Model(*SMOL, 0.603, Q6_K, Q6_K),
    Q8_SMOL: Model(*SMOL, Q8, Q8, Q4),
    BF16_SMOL: Model(*SMOL, BF16, BF16, BF16),
    **{f"smol-1.7b-{type}.gguf": Model(*SMOL, size, Q6_K, Q6_K) for type, size in OTHER_TYPES.items()},
    "smol-1.7b-mxfp4.gguf": Model(*SMOL, OTHER_TYPES["mxfp4"], Q8, Q4),
}


@dataclass(frozen=True)
class Row:
    name: str
    model: str  # a file in the models folder
    clients: int
    own: int  # prompt tokens that are a client's own
    output: int
    shared: int = 0  # prompt tokens, before its own, that every client has
    target: float | None = None  # the least that llama-server's time divided by ours should be
    precision: str = "auto"  # llama-server runs only the file as it is
    openvino_model: str | None = None  # a folder in the models folder, with its nearest to our precision
    openvino_target: float | None = None

    @property
    def weights(self) -> Model:
        return Model(*SMOL, INT8, Q8, Q4) if self.precision == "int8" else MODELS[self.model]

    @property
    def prompt(self) -> int:
        return self.shared + self.own

    def prompts(self, round_number: int) -> list[list[int]]:
        """Equal for every contender, and unlike those of any other row or round."""
        draw = random.Random(f"{self.name} {round_number}")
        bos, tokens, *_ = self.weights
        prefix = draw.choices(tokens, k=self.shared)
        prompts = (prefix + draw.choices(tokens, k=self.own) for _ in range(self.clients))
        return [[bos, *prompt[1:]] for prompt in prompts]

    def warm_up(self) -> "Row":
        """Enough to touch every weight, slot and connection."""
        return replace(self, name=f"{self.name} warm-up", shared=0, own=8, output=4)

    def describe(self) -> str:
        prompt = f"{self.shared:,} shared + {self.own:,}" if self.shared else f"{self.own:,}"
        return f"{self.clients} \u00d7 ({prompt} + {self.output})"


TABLE = (
    Row("decode", Q8_270M, clients=1, own=32, output=192, target=1.5),
    Row("batch", Q8_270M, clients=16, own=128, output=48, target=2.0),
    Row("prefill", Q8_270M, clients=1, own=2048, output=1, target=2.0),
    Row("shared-prefix", Q8_270M, clients=8, shared=1024, own=32, output=32, target=6.0),
    Row("1b-decode", Q8_1B, clients=1, own=8, output=64, target=1.2),
    Row("1b-batch", Q8_1B, clients=8, own=48, output=24, target=1.6),
    Row("q4-batch", Q4_270M, clients=16, own=128, output=48, target=1.5),
)


def _smol_rows(name: str, model: str, decode_target: float | None, **others: Any) -> tuple[Row, ...]:
    """`others` has the targets of the batch and the prompt, and what all three rows share."""
    decode: dict[str, Any] = others | {"target": decode_target, "openvino_target": None}
    return (
        Row(f"{name}-decode", model, clients=1, own=8, output=48, **decode),
        Row(f"{name}-batch", model, clients=8, own=64, output=24, **others),
        Row(f"{name}-prefill", model, clients=1, own=1000, output=1, **others),
    )


SMOL_TABLE = (
    *_smol_rows("q4_k_m", K_SMOL, 1.6, target=2.5, openvino_model=OPENVINO_INT4, openvino_target=1.0),
    *_smol_rows("q8_0", Q8_SMOL, 1.1, target=2.5, openvino_model=OPENVINO_INT8, openvino_target=1.0),
    *_smol_rows("bf16", BF16_SMOL, 1.2, target=1.3),
    *_smol_rows("int8", BF16_SMOL, None, precision="int8", openvino_model=OPENVINO_INT8, openvino_target=1.2),
)
TYPES_TABLE = tuple(
    row
    for type in OTHER_TYPES
    for row in (
        Row(f"{type}-decode", f"smol-1.7b-{type}.gguf", clients=1, own=8, output=48, target=1.0),
        Row(f"{type}-batch", f"smol-1.7b-{type}.gguf", clients=8, own=64, output=24, target=2.0),
    )
)
GEMMA4_TABLE = (
    Row("e2b-decode", Q8_E2B, clients=1, own=8, output=48, target=1.2),
    Row("e2b-batch", Q8_E2B, clients=8, own=64, output=24, target=2.0),
    Row("e2b-prefill", Q8_E2B, clients=1, own=2048, output=1, target=3.0),
    Row("experts-decode", Q8_EXPERTS, clients=1, own=8, output=48),
    Row("experts-batch", Q8_EXPERTS, clients=8, own=64, output=24, target=1.5),
    Row("experts-prefill", Q8_EXPERTS, clients=1, own=1000, output=1),
)
GROUPS = {
    "table": TABLE,
    "1.7b": SMOL_TABLE,
    "types": TYPES_TABLE,
    "gemma-4": GEMMA4_TABLE,
    "qwen3.5": (
        Row("hybrid-decode", Q8_HYBRID, clients=1, own=8, output=48),
        Row("hybrid-batch", Q8_HYBRID, clients=8, own=64, output=24, target=1.5),
    ),
    "clients": tuple(Row(f"clients-{n}", Q8_270M, n, own=32, output=32) for n in (1, 2, 4, 8, 16, 32, 64)),
    "lengths": tuple(Row(f"length-{n}", Q8_270M, 1, own=n, output=16) for n in (512, 2048, 8192, 16384)),
}
ROWS = {row.name: row for group in GROUPS.values() for row in group}
GROUPS["all"] = tuple(ROWS.values())


def select_rows(names: list[str]) -> list[Row]:
    """The rows with these names or in these groups, each once."""
    return list(dict.fromkeys(row for name in names for row in GROUPS.get(name) or [ROWS[name]]))
