"""What is asked of the engine."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from gemma_engine.errors import RequestError
from gemma_engine.types.lens import Intervention, Watch, WorkspaceOff
from gemma_engine.types.span import Medium, Span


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
    window: int | None = None  # as in llama.cpp, all three then count this many last tokens, the prompt's too

    def __post_init__(self) -> None:
        if not (math.isfinite(self.presence + self.frequency + self.repetition) and self.repetition > 0):
            raise RequestError(f"penalties must be finite, and that for repetition above 0, unlike {self}")

    @property
    def is_on(self) -> bool:
        return (self.presence, self.frequency, self.repetition) != (0, 0, 1)


@dataclass(frozen=True)
class Defaults:
    """A model's own settings, for whatever a request leaves out."""

    sampling: Sampling = Sampling()
    penalties: Penalties = Penalties()
    stop: tuple[str, ...] = ()  # these end a reply besides the request's own
    max_tokens: int | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Guidance:
    """With c and u the logprobs after the prompt and the negative prompt, draw from `u + scale * (c - u)`."""

    scale: float
    negative_prompt: tuple[int, ...]
    spans: tuple[Span, ...] = ()  # in the negative prompt


@dataclass(frozen=True)
class Question:
    """Asks for a `Decision` among the first few of `ModelCard.codes`, in place of a reply."""

    options: int
    reports_code_mass: bool = False
    tokens: tuple[int, ...] = ()  # one for each option, in place of the codes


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
    thinking_budget: int | None = None  # tokens, after which a thought is closed
    guidance: Guidance | None = None
    question: Question | None = None
    watch: Watch | None = None
    interventions: tuple[Intervention, ...] = ()  # applied in order
    cache_scope: bytes = b""  # prefixes are shared only within one scope
    logprobs: int | None = None  # report each new token's logprob, with this many alternatives
    prompt_logprobs: bool = False  # and the same for prompt[1:]
    generated: tuple[int, ...] = ()  # what an earlier attempt produced; the reply goes on after it
    priority: int = 0  # lower runs first; it changes when the tokens come, never which
    flex: bool = False  # ranks below every priority, gives up its pages, and has no pace to keep
    owner: str = ""  # owners take turns, and `priority` counts among the requests of one
    adapter: str | None = None  # a name among `ModelCard.adapters`, or the digest in that card
    stop_tokens: frozenset[int] = frozenset()  # besides the model's; `ignore_eos` does not apply to these
    embeds: bool = False  # asks for the prompt's vector, in place of a reply
    spans: tuple[Span, ...] = ()  # in the prompt, in order
    # What the spans name, by digest.
    media: Mapping[bytes, Medium] = field(default_factory=dict, compare=False)
    workspace_off: WorkspaceOff | None = None  # acts before any interventions

    @property
    def prompt_lengths(self) -> list[int]:
        """One for each sequence that it needs."""
        if self.guidance:
            return [len(self.prompt), len(self.guidance.negative_prompt)]
        if self.workspace_off:
            return [len(self.prompt), len(self.prompt)]
        return [len(self.prompt)]

    @property
    def prefix_scope(self) -> bytes:
        """Requests share cached prefixes only if this is equal."""
        return repr((self.cache_scope, self.adapter)).encode()

    def scoped(self, span: Span) -> Span:
        """As the caches name it. How soon an answer comes must not tell which pictures others have sent."""
        return span._replace(digest=span.digest + self.cache_scope)
