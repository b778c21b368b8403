"""The operations that a decoder is made of: `native` (C++ kernels) and `reference` (plain jax.numpy).

Shapes: T rows of the step, D width, H head size. Weights and the cache arrive as whole stacks with the index
of a `layer`, because XLA would copy a slice. Only the first `rows` of T are real; the rest hold anything.

An op that takes no `rows` may put its work off, and give a `Formula`. Products take those as arrays.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from gemma_engine.kernels.layout import MixedStack, PackedLoras
from gemma_engine.ops.formula import Formula
from gemma_engine.types import Activation, LayerSpec, Recurrence

if TYPE_CHECKING:  # families name these ops, and the router reads families without JAX
    from jax import Array

Input: TypeAlias = Any  # NumPy's on its way to a program, and an `Array` inside it
Int: TypeAlias = "Array | int"
Lazy: TypeAlias = "Array | Formula"
Gate: TypeAlias = Activation | Literal["sigmoid", "relu"]
Matrices: TypeAlias = "Array | MixedStack"


class Edits(NamedTuple):
    """Changes to layers' outputs h, made in order. Each is `h += (h . u) * w` on one sequence's rows.

    One that steers is `h += |h| * w` instead, and spares position 0, which attention uses as a sink.
    """

    places: Input  # [E, 4]: the layer, the sequence, whether it steers, and its one position or else -1
    vectors: Input  # [E, 2, D]: u and w
    real: Input  # how many of the E are not padding


class Captures(NamedTuple):
    """Which layers' outputs to keep."""

    places: Input  # [C, 2]: the layer and the row
    real: Input


class SoftTokens(NamedTuple):
    """What an encoder has made of a span takes the place of some rows' embeddings."""

    values: Input  # [T, D]
    is_soft: Input  # [T]


class Batch(NamedTuple):
    """One step's tokens, from any mix of sequences. The rows whose output is wanted come first."""

    tokens: Input  # [T]
    positions: Input  # [T]
    sequences: Input  # [T], rows of the page tables
    rows: Input
    output_rows: Input
    edits: Edits | None = None  # both or neither
    captures: Captures | None = None
    adapters: Input | None = None  # [T]: the number of each row's adapter, or 0
    block_ends: Input | None = None  # [T]: the last position of each row's block, or else its own
    soft_tokens: SoftTokens | None = None
    token_types: Input | None = None  # [T]: 1 in the second of a pair of texts

    @classmethod
    def of_columns(cls, columns: np.ndarray, num_rows: int, num_outputs: int) -> Batch:
        tokens, positions, sequences = columns
        return cls(tokens, positions, sequences, np.int32(num_rows), np.int32(num_outputs))

    def last_keys(self, spec: LayerSpec) -> Array:
        """[T]: the last position that each row sees."""
        if self.block_ends is None or not spec.ahead:
            return self.positions
        return self.block_ends.clip(max=self.positions + spec.ahead)


class RowLoras(NamedTuple):
    """Adds to each row of a product what the row's adapter has for that matrix."""

    packed: PackedLoras
    adapters: Array  # [T]


class Linear(NamedTuple):
    matrices: Matrices
    loras: RowLoras | None = None


class AttentionWeights(NamedTuple):
    qkv: Linear
    output: Linear
    qkv_biases: Array | None = None
    gates: Array | None = None  # [T, heads * H]: their sigmoid scales what the heads found


class Turning(NamedTuple):
    """RoPE on the query and key heads, each normalised first if there are gains for the two."""

    rotations: Array  # a head that is wider than these turns only in part
    gains: tuple[Array, Array] | None = None
    normalises_values: bool = False  # without a gain
    eps: float = 0


class PagedCache(NamedTuple):
    """One cache group. Within a page, the order of the numbers is the ops' own."""

    pages: Array  # int16 [layers, pages, *page_shape]; or float32 [layers, slots, state]
    # [sequences, position // PAGE_TOKENS]; or for each sequence a `StateTable` of kernels.h
    page_tables: Array


class DeltaWeights(NamedTuple):
    """Whole stacks."""

    convolution: Array  # [layers, channels, 1, taps]
    rates: Array  # [layers, value heads], negative
    rate_biases: Array
    gains: Array


class Routes(NamedTuple):
    """Each row's experts, the best first."""

    chosen: Array  # [T, K]
    shares: Array  # [T, K]


class Ops(Protocol):
    @property
    def name(self) -> str:
        """The instruction set in use, or "reference"."""

    @property
    def precise(self) -> Ops:
        """The same ops, except that they never round the activations that bf16 weights multiply."""

    def arithmetic(self, has_bf16: bool) -> str:
        """Equal names give equal bits. `has_bf16` is whether any matrix but a sensitive one is bf16."""

    def new_pages(self, shape: tuple[int, ...], dtype: str = "int16") -> Array:
        """Zeros for a cache group."""

    def progress(self) -> int:
        """A number that keeps changing while any op advances. Safe to call from another thread."""

    def embed(self, table: Array, tokens: Array, rows: Int, *, scale: float) -> Array: ...

    def empty(self, shape: tuple[int, ...]) -> Array:
        """Floats that hold anything."""

    def evaluate(self, x: Lazy, rows: Int) -> Array: ...

    def copy(self, x: Array, rows: Int) -> Array:
        """Of an array that must outlast being written over. XLA's own copy would take one thread."""

    def add(self, x: Lazy, other: Lazy) -> Lazy: ...

    def join(self, x: Lazy, other: Lazy) -> Lazy:
        """Each row of the two, end to end."""

    def gate(self, gates: Lazy, ups: Lazy, *, activation: Gate) -> Lazy:
        """activation(gates) * ups"""

    def scale(self, x: Lazy, factor: float) -> Lazy: ...

    def multiply(self, x: Lazy, factors: Array, layer: Int) -> Lazy:
        """A layer has one factor, or one for each column."""

    def clip(self, x: Lazy, lowest: Array, highest: Array, layer: Int) -> Lazy:
        """A layer has one of each bound."""

    def add_bias(self, x: Lazy, biases: Array, layer: Int) -> Lazy: ...

    def activate(self, x: Lazy, activation: Gate) -> Lazy: ...

    def rms_norm(self, x: Lazy, gains: Array | None, layer: Int, *, eps: float) -> Lazy: ...

    def layer_norm(self, x: Lazy, gains: Array, biases: Array, layer: Int, *, eps: float) -> Lazy: ...

    def linear(
        self, x: Lazy, weights: Matrices, layer: Int, rows: Int, loras: RowLoras | None = None
    ) -> Array: ...

    def gated_mlp(
        self, x: Lazy, gate_up: Linear, down: Linear, layer: Int, rows: Int, *, activation: Activation
    ) -> Array:
        """down(activation(gate) * up). In an ordinary stack, the panels of gate and up alternate."""

    def route(
        self, scores: Array, scales: Array, layer: Int, rows: Int, *, chosen: int, scale: float
    ) -> Routes:
        """Shares are a softmax over the best of `scores * scale`, times those experts' own `scales`."""

    def mix_experts(
        self,
        x: Lazy,
        routes: Routes,
        gate_up: Matrices,
        down: Matrices,
        layer: Int,
        rows: Int,
        *,
        experts: int,
        activation: Activation,
    ) -> Array:
        """The chosen experts' gated MLPs, summed by their shares. Each matrix is all experts', end to end."""

    def rotations(self, positions: Array, frequencies: Array, rows: Int) -> Array:
        """[H / 2] frequencies give [T, H]: cosines, then sines."""

    def rotate(
        self, qkv: Array, turning: Turning, layer: Int, rows: Int, *, kv_heads: int, head_dim: int
    ) -> Array:
        """With no `kv_heads`, the rows hold only queries."""

    def attend(
        self, qkv: Array, cache: PagedCache, batch: Batch, layer: Int, rows: Int, *, spec: LayerSpec
    ) -> tuple[Array, Array]:
        """Cache the keys and values of the whole batch, and attend for `rows`. Also gives the new pages.

        The rows of a layer that shares another's keys and values hold only queries.
        """

    def self_attention(
        self,
        x: Lazy,
        weights: AttentionWeights,
        turning: Turning,
        cache: PagedCache,
        batch: Batch,
        layers: tuple[Int, Int],
        rows: Int,
        *,
        spec: LayerSpec,
    ) -> tuple[Array, Array]:
        """`linear`, `rotate`, `attend` and `linear` again. Also gives the new pages.

        `layers` are its index in the weights and in the cache. `rows` attend, as in `attend`.
        """

    def log_mel(self, frames: Array, filters: Array, rows: Int, *, floor: float) -> Array:
        """log(floor + the magnitudes of each frame's spectrum @ filters). Frames are a power of two wide."""

    def convolve(self, x: Array, taps: Array, rows: Int) -> Array:
        """Along the rows, each column with a filter of its own. The last of `taps` meets the row itself."""

    def attend_nearby(self, qkv: Array, by_distance: Array, rows: Int, *, heads: int, cap: float) -> Array:
        """With no cache. A row sees `len(by_distance)` rows, itself and those before it.

        Each key has the row of `by_distance` for its distance added to it, and scores are capped softly.
        """

    def recur(
        self,
        projected: tuple[Array, Array, Array],
        weights: DeltaWeights,
        cache: PagedCache,
        batch: Batch,
        layer: Int,
        layer_in_cache: Int,
        *,
        spec: Recurrence,
        eps: float,
    ) -> tuple[Array, Array]:
        """A gated DeltaNet over the whole batch, up to its last product. Also gives the new states.

        It is given the queries, keys, values and gates together; then what decides each head's decay, and
        how strongly it writes.
        """

    def edit(self, x: Array, batch: Batch, edits: Edits, layer: Int, rows: Int) -> Array:
        """x after the edits of this layer."""

    def capture(self, states: Array, x: Array, captures: Captures, layer: Int, rows: Int) -> Array:
        """`states`, [C, D], with the captures of this layer taken from x."""

    def soft_cap(self, logits: Array, rows: Int, *, cap: float) -> Array:
        """cap * tanh(logits / cap), except that -inf stays."""

    def best_tokens(
        self, x: Array, head: Array, screen: Array | None, allowed: Array, rows: Int, *, count: int
    ) -> tuple[Array, Array]:
        """Ids and exact logits, best first, of the tokens whose bit is set in `allowed`, uint16 [T, V / 16].

        A screen finds them sooner, but may miss one near the end.
        """
