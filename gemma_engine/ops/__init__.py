"""The operations that a decoder is made of: `native` (C++ kernels) and `reference` (plain jax.numpy).

Shapes: T rows of the step, D width, H head size, L layers. Weights arrive as whole stacks with a `Site`
that names the layer, because XLA would copy a slice. Rows past `Site.rows` are padding and hold anything.
"""

from typing import Literal, NamedTuple, Protocol

from jax import Array


class Site(NamedTuple):
    """Which layer of a stack an op uses, and how many of its rows are real."""

    layer: Array | int
    rows: Array | int


class Pools(NamedTuple):
    """[layers of that kind, pages, KV heads, 2, PAGE_TOKENS, H]; within a page, the order is the ops' own."""

    global_: Array
    local: Array


class Edits(NamedTuple):
    """Changes to blocks' outputs h, made in order. Each is `h += (h . u) * w` on one sequence's rows.

    One that steers is `h += |h| * w` instead, and spares position 0, which attention uses as a sink.
    """

    places: Array  # [E, 3]: the layer, the sequence, and whether it steers
    vectors: Array  # [E, 2, D]: u and w
    real: Array  # how many of the E are not padding


class Cells(NamedTuple):
    """Which blocks' outputs to keep."""

    places: Array  # [C, 2]: the layer and the row
    real: Array


class Batch(NamedTuple):
    """One step's tokens, from any mix of sequences. The rows whose output is wanted come first."""

    tokens: Array  # [T]
    positions: Array  # [T]
    sequences: Array  # [T], rows of `page_tables`
    page_tables: Array  # [global or local, sequences, pages]
    rows: Array
    read_rows: Array
    edits: Edits | None = None  # both or neither
    cells: Cells | None = None


class Ops(Protocol):
    @property
    def name(self) -> str:
        """Names the arithmetic: equal names give equal bits."""

    def progress(self) -> int:
        """A number that keeps changing while any op advances. Safe to call from another thread."""

    def embed(self, table: Array, tokens: Array, rows: Array | int, *, scale: float) -> Array: ...

    def linear(self, x: Array, weights: Array, at: Site) -> Array: ...

    def gated_linear(
        self, x: Array, weights: Array, at: Site, *, activation: Literal["silu", "gelu"]
    ) -> Array:
        """activation(gate) * up, where the panels of `weights` alternate between gate and up."""

    def rms_norm(self, x: Array, gains: Array, at: Site, *, eps: float) -> Array: ...

    def add_residual(self, x: Array, update: Array, gains: Array | None, at: Site, *, eps: float) -> Array:
        """x + update, which is normalised first if there are gains."""

    def rotations(self, positions: Array, frequencies: Array, rows: Array | int) -> Array:
        """[global or local, H / 2] frequencies give [global or local, T, H]: cosines, then sines."""

    def rotate(
        self,
        qkv: Array,
        rotations: Array,
        query_gains: Array | None,
        key_gains: Array | None,
        is_local: Array,
        at: Site,
        *,
        kv_heads: int,
        eps: float,
    ) -> Array:
        """RoPE on the query and key heads, each normalised first if there are gains."""

    def attend(
        self, qkv: Array, pools: Pools, batch: Batch, is_local: Array, at: Site, *, window: int, scale: float
    ) -> tuple[Array, Pools]:
        """Cache the batch's keys and values, then attend for `at.rows`. `at.layer` counts within a pool."""

    def edit(self, x: Array, batch: Batch, edits: Edits, at: Site) -> Array:
        """x after the edits of this layer."""

    def record(self, states: Array, x: Array, cells: Cells, at: Site) -> Array:
        """`states`, [C, D], with the cells of this layer taken from x."""

    def best_tokens(
        self, x: Array, head: Array, screen: Array | None, allowed: Array, rows: Array | int, *, count: int
    ) -> tuple[Array, Array]:
        """Ids and exact logits, best first, of the tokens whose bit is set in `allowed`, uint16 [T, V / 16].

        A screen finds them sooner, but may miss one near the end.
        """
