"""The workloads. In each, all clients send one request at the same moment."""

import random
from dataclasses import dataclass, replace

from gemma_engine.types import Sampling

SAMPLING = Sampling(temperature=1.0, top_k=64, top_p=0.95)
BOS = 2  # sent by the client, so that no server adds one and all see the same tokens
ORDINARY_TOKENS = range(1_000, 250_000)

Q8_270M, Q4_270M, Q8_1B = "gemma-3-270m-q8_0.gguf", "gemma-3-270m-q4_0.gguf", "random-1b-q8_0.gguf"


@dataclass(frozen=True)
class Row:
    name: str
    model: str  # a file in the models folder
    clients: int
    own: int  # prompt tokens that are a client's own
    output: int
    shared: int = 0  # prompt tokens, before its own, that every client has
    target: float | None = None  # the least that llama-server's time divided by ours should be

    @property
    def prompt(self) -> int:
        return self.shared + self.own

    def prompts(self, round_number: int) -> list[list[int]]:
        """Equal for every contender, and unlike those of any other row or round."""
        draw = random.Random(f"{self.name} {round_number}")
        prefix = draw.choices(ORDINARY_TOKENS, k=self.shared)
        prompts = (prefix + draw.choices(ORDINARY_TOKENS, k=self.own) for _ in range(self.clients))
        return [[BOS, *prompt[1:]] for prompt in prompts]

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
GROUPS = {
    "table": TABLE,
    "clients": tuple(Row(f"clients-{n}", Q8_270M, n, own=32, output=32) for n in (1, 2, 4, 8, 16, 32, 64)),
    "lengths": tuple(Row(f"length-{n}", Q8_270M, 1, own=n, output=16) for n in (512, 2048, 8192, 16384)),
}
ROWS = {row.name: row for group in GROUPS.values() for row in group}


def select_rows(names: list[str]) -> list[Row]:
    """The rows with these names or in these groups, each once."""
    return list(dict.fromkeys(row for name in names for row in GROUPS.get(name) or [ROWS[name]]))
