"""Plain data that every layer shares. All of it can be pickled, and none of it needs JAX."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, get_args

from gemma_engine.errors import ModelError, RequestError

Precision = Literal["bf16", "q8", "q4"]
FinishReason = Literal["stop", "length", "error"]

PRECISIONS: tuple[Precision, ...] = get_args(Precision)  # the widest first
MAX_INTERVENTIONS = 4  # in one request; a step's table of edits is sized by it


@dataclass(frozen=True)
class Rope:
    """Pair `i` of a head turns by `position * base ** (-2i / head_dim) / divisors[i]`."""

    base: float
    divisors: tuple[float, ...] = (1.0,)  # one for all pairs (linear scaling), or one each (Llama 3)


@dataclass(frozen=True)
class ModelConfig:
    """The shape of a decoder. The defaults describe Llama; Qwen3 and Gemma 3 switch parts on."""

    family: Literal["gemma3", "llama", "qwen3"]
    vocab_size: int
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    query_scale: float  # multiplies q . k
    rope: Rope
    norm_eps: float = 1e-6
    embedding_scale: float = 1.0
    activation: Literal["silu", "gelu"] = "silu"
    tied_head: bool = True
    qk_norm: bool = False
    post_norms: bool = False
    local_layers: tuple[int, ...] = ()  # these see keys at distances 0 to window - 1
    window: int = 0
    local_rope: Rope | None = None


@dataclass(frozen=True)
class Sampling:
    """How the next token is drawn. The defaults leave the model's distribution as it is."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0  # relative to the likeliest token

    def __post_init__(self) -> None:
        if not (math.isfinite(self.temperature) and self.temperature >= 0):
            raise RequestError(f"temperature must be 0 or more, not {self.temperature}", "temperature")
        if self.top_k < 0:
            raise RequestError(f"top_k must be 0 (off) or more, not {self.top_k}", "top_k")
        for name, value in (("top_p", self.top_p), ("min_p", self.min_p)):
            if not 0 <= value <= 1:
                raise RequestError(f"{name} must be between 0 and 1, not {value}", name)


@dataclass(frozen=True)
class Penalties:
    presence: float = 0.0  # taken from the logit of each token that the reply has used
    frequency: float = 0.0  # and this, for each time
    repetition: float = 1.0  # shrinks the logit of each token in the prompt or reply, as in transformers


@dataclass(frozen=True)
class Guidance:
    """With c and u the logprobs after the prompt and the negative prompt, draw from `u + scale * (c - u)`."""

    scale: float
    negative_prompt: tuple[int, ...]


@dataclass(frozen=True)
class Question:
    """Asks for a `Decision` among the first few of `ModelCard.codes`, in place of a reply."""

    options: int
    reports_code_mass: bool = False


@dataclass(frozen=True)
class Decision:
    probabilities: tuple[float, ...]
    code_mass: float | None  # the share of the model's next token that is one of those codes


@dataclass(frozen=True)
class Watch:
    """Asks for a `Column` at each position from `first_position` on, up to the last that is an input."""

    layers: tuple[int, ...]
    first_position: int
    jacobian: bool = False  # else the logit lens
    top_k: int = 5
    pinned: tuple[tuple[int, ...], ...] = ()  # each word's single-token forms
    words_only: bool = False  # filters `Cell.top`; probabilities and ranks are over the whole vocabulary


@dataclass(frozen=True)
class Cell:
    """What one layer was about to say."""

    top: tuple[tuple[int, float], ...]  # (token, probability), best first
    ranks: tuple[int, ...]  # for each pinned word, how many tokens beat its best form


@dataclass(frozen=True)
class Column:
    position: int
    token: int  # the input there
    cells: tuple[Cell, ...]  # one for each of `Watch.layers`


@dataclass(frozen=True)
class Intervention:
    """A change to these layers' outputs, along the directions of tokens."""

    kind: Literal["steer", "ablate", "swap"]
    tokens: tuple[int, ...]  # one; for a swap, the source and then the target
    layers: tuple[int, ...]
    alpha: float
    jacobian: bool = False  # whether the directions are the Jacobian lens's, or the logit lens's


@dataclass(frozen=True)
class Request:
    """One sequence to continue. Equal requests give equal tokens on equal fingerprints."""

    id: str
    prompt: tuple[int, ...]
    max_tokens: int  # counts `generated` too; 0 only scores the prompt
    sampling: Sampling = Sampling()
    seed: int = 0
    ignore_eos: bool = False
    min_tokens: int = 0  # no stop token is drawn before this many others
    penalties: Penalties = Penalties()
    logit_bias: tuple[tuple[int, float], ...] = ()
    grammar: str | None = None  # in llguidance's format; a stop token can come only where it is satisfied
    guidance: Guidance | None = None
    question: Question | None = None
    watch: Watch | None = None
    interventions: tuple[Intervention, ...] = ()  # applied in order
    cache_scope: bytes = b""  # prefixes are shared only within one scope
    logprobs: int | None = None  # report each new token's logprob, with this many alternatives
    prompt_logprobs: bool = False  # and the same for prompt[1:]
    generated: tuple[int, ...] = ()  # what an earlier attempt produced; the reply goes on after it
    priority: int = 0  # lower runs first; it changes when the tokens come, never which


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability before temperature or filtering, and the likeliest tokens there."""

    value: float
    top: tuple[tuple[int, float], ...] = ()  # (token, logprob), best first


@dataclass
class TokenEvent:
    """What one step did for one request. A stop token is reported like any other, with `stop`."""

    request_id: str
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # one for each of `tokens`, if asked for
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # all at once, in the first event
    columns: list[Column] = field(default_factory=list)  # each comes with the token that follows it
    decision: Decision | None = None
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    finish_reason: FinishReason | None = None
    error: str | None = None  # set when `finish_reason` is "error"

    def extend(self, later: TokenEvent) -> None:
        """Make this one event out of itself and the request's next."""
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.columns += later.columns
        self.finish_reason, self.error = later.finish_reason, later.error


@dataclass(frozen=True)
class EngineOptions:
    """How a model is run. `None` leaves the choice to the engine."""

    precision: Precision | Literal["auto"] = "auto"
    ops: Literal["native", "reference"] = "native"
    threads: int | None = None  # default: the physical cores that this process may use
    max_context: int | None = None  # default: the model's own, where memory allows
    max_batch: int = 64  # sequences running at once
    step_tokens: int = 256  # tokens in one step; longer prompts are read in chunks
    cache_bytes: int | None = None  # size of the page pool
    prefix_cache: bool = True
    screened_head: bool = True
    speculation: bool = True
    decision_head: str | None = None  # a folder with a trained readout; default: the output head's own rows
    introspection: bool = True  # whether requests may watch layers and intervene
    lens: str | None = None  # a file with a Jacobian lens

    def __post_init__(self) -> None:
        for name, choices in (
            ("precision", ("auto", *PRECISIONS)),
            ("ops", ("native", "reference")),
        ):
            if getattr(self, name) not in choices:
                raise ModelError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        for name in ("threads", "max_context", "max_batch", "step_tokens", "cache_bytes"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value > 0):
                raise ModelError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        if self.lens and not self.introspection:
            raise ModelError("A lens is of no use with introspection switched off. Leave out one of the two.")


@dataclass(frozen=True)
class EngineStats:
    """A snapshot of an engine's load."""

    running: int
    waiting: int
    pages: int
    free_pages: int  # counts pages that only the prefix cache still remembers
    preemptions: int
