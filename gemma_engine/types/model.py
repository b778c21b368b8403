"""The shape of a model, whatever its family or file."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

Precision = Literal["bf16", "q8", "int8", "q4"]
# These are only ever kept from a file.
GgufType = Literal[
    "q4_1", "q5_0", "q5_1", "mxfp4", "iq4_nl", "iq4_xs", "q3_k", "iq3_s", "q4_k", "q5_k", "q6_k"
]
WeightType = Precision | GgufType
Activation = Literal["silu", "gelu", "exact_gelu"]  # "gelu" is the one with tanh
# Where a layer's keys and values come from: a matrix each, one matrix for both, or the cache of the last
# layer that has the same `CacheSpec` and computes its own.
KvSource = Literal["own", "tied", "shared"]
Task = Literal["text", "embeddings", "ranking"]  # what a model gives

WHOLE_PROMPT = 1 << 30  # as `LayerSpec.ahead`
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


@dataclass(frozen=True)
class Rope:
    """Pair `i` of a head turns by `position * base ** (-2i / head_dim) / divisors[i]`."""

    base: float
    divisors: tuple[float, ...] = (1.0,)  # one for all pairs, or one each; infinity holds a pair still
    # If given, only that many of a head's first values turn, as if they were the whole.
    width: int | None = None


@dataclass(frozen=True)
class KeyValueSpec:
    """What attention keeps of each token, and for how long."""

    kv_heads: int
    head_dim: int
    window: int | None = None


@dataclass(frozen=True)
class StateSpec:
    """A recurrent layer keeps so many floats for a whole sequence, and nothing for each token."""

    size: int


CacheSpec = KeyValueSpec | StateSpec  # layers with equal ones are a cache group


@dataclass(frozen=True)
class Recurrence:
    """A gated DeltaNet, which takes the place of attention."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution over queries, keys and values
    is_tiled: bool = False  # value heads take the key heads in turn, rather than in runs

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim + self.taps * self.channels


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # for each token
    width: int


@dataclass(frozen=True)
class LayerSpec:
    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int
    query_scale: float  # multiplies q . k
    rope: Rope
    window: int | None = None  # a query sees the keys at distances 0 to window - 1, or else all
    kv: KvSource = "own"
    experts: Experts | None = None
    per_layer_width: int | None = None  # of an embedding that each token has for this layer alone
    ahead: int = 0  # how many later keys a query sees too, of those in its own block of the prompt
    recurrence: Recurrence | None = None

    @property
    def cache(self) -> CacheSpec:
        if self.recurrence:
            return StateSpec(self.recurrence.state)
        return KeyValueSpec(self.kv_heads, self.head_dim, self.window)


@dataclass(frozen=True)
class Encoder:
    """As in BERT, a token's embedding gains one for its position and one for its type, and is normalised.

    Each layer then ends with a norm, so none follows the last.
    """

    positions: int
    token_types: int
    first_position: int = 0  # among those that are stored


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    width: int
    context: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float = 1e-6
    embedding_scale: float = 1.0
    activation: Activation = "silu"
    tied_head: bool = True
    logit_cap: float | None = None  # if given, logits are cap * tanh(x / cap)
    banned_tokens: tuple[int, ...] = ()  # are never drawn
    # If given, it only drafts, from the state and cache of a model of that width.
    target_width: int | None = None
    encoder: Encoder | None = None

    @cached_property
    def distinct_specs(self) -> tuple[LayerSpec, ...]:
        return tuple(dict.fromkeys(self.layers))

    @property
    def is_recurrent(self) -> bool:
        return any(spec.recurrence for spec in self.distinct_specs)

    @property
    def longest_block(self) -> int:
        """The tokens of a block see each other both ways, so one step must hold them all."""
        ahead = max(spec.ahead for spec in self.distinct_specs)
        return min(self.context, ahead + 1) if ahead else 0

    @cached_property
    def cache_groups(self) -> dict[CacheSpec, int]:
        """How many layers write to each group, in the order of their first layers."""
        writers = Counter(spec.cache for spec in self.layers if spec.kv != "shared")
        return {spec.cache: writers[spec.cache] for spec in self.layers}

    @cached_property
    def last_writer(self) -> int:
        """Once this layer has cached their keys and values, only the rows that need logits go on."""
        return max((layer for layer, spec in enumerate(self.layers) if spec.kv != "shared"), default=-1)


@dataclass(frozen=True)
class Pairing:
    """How a cross-encoder reads a query and a document as one text."""

    separator: tuple[int, ...]
    has_types: bool  # the tokens after the separator are of the second type


@dataclass(frozen=True)
class Embedder:
    """How a model that gives vectors, and no replies, reads a text and sums it up."""

    pooling: Literal["mean", "first", "last"]
    dimensions: int
    prompts: tuple[tuple[str, str], ...] = ()  # by name, to go before a text
    default_prompt: str = ""
    end_token: int | None = None  # goes after it
    is_chat: bool = False  # in place of those two, the text is a user's message and the prompt a system's
    lowercases: bool = False
    pairing: Pairing | None = None  # of a cross-encoder, whose vector is one number: the logit of a match

    @property
    def task(self) -> Task:
        return "ranking" if self.pairing else "embeddings"
