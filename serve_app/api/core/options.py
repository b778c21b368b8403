"""How a reply is to be generated, whichever protocol asked for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from serve_app.api.core.lens_fields import Intervention, Lens, WorkspaceLevel
from serve_app.api.core.output_format import OutputFormat


@dataclass(frozen=True, kw_only=True)
class Options:
    """What is None is the model's own."""

    cache_scope: bytes
    n: int = 1
    max_tokens: int | None = None  # it shrinks to what the context leaves
    default_max_tokens: int | None = None  # and this to the lens's limit too; None fills the context
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: Sequence[str] = ()
    stop_tokens: frozenset[int] = frozenset()
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    output_format: OutputFormat | None = None
    guidance_scale: float = 1.0
    logprobs: int | None = None  # report them, with this many alternatives
    prompt_logprobs: bool = False
    lens: Lens | None = None
    interventions: Sequence[Intervention] = ()
    workspace_off: WorkspaceLevel | None = None
