"""How a reply is to be generated, whichever protocol asked for it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request

from gemma_engine.text.loops import LoopRule
from serve_app.api.core.lens_fields import Intervention, Lens, WorkspaceLevel
from serve_app.api.core.output_format import OutputFormat
from serve_app.api.core.schema import ReplyBody, SamplingBody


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
    thinking_budget: int | None = None  # None sets none
    loops: LoopRule | None = None  # that end the reply
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    penalty_window: int | None = None  # the last tokens that penalties count; with 0 there are none
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    output_format: OutputFormat | None = None
    guidance_scale: float = 1.0
    logprobs: int | None = None  # report them, with this many alternatives
    prompt_logprobs: bool = False
    lens: Lens | None = None
    interventions: Sequence[Intervention] = ()
    workspace_off: WorkspaceLevel | None = None


def cache_scope(client: bytes, salt: str) -> bytes:
    """`client` stands for the API key."""
    return hashlib.sha256(client + b" " + salt.encode()).digest()


def reply_options(body: ReplyBody, request: Request, budget: int | None = None, **own: Any) -> Options:
    """`own` are the options that the protocol spells in its own way, as it may the `budget` for thinking."""
    settings = request.app.state.fleet.roster.settings
    budgets = body.thinking_token_budget, budget, settings.thinking_budget
    budget = next((each for each in budgets if each is not None), -1)
    return Options(
        cache_scope=cache_scope(request.state.client, body.cache_salt),
        thinking_budget=None if budget < 0 else budget,
        # Whoever asks for a reply that goes on past its end means it to run to its limit.
        loops=_loop_rule(body, by_default=settings.end_loops and not own.get("ignore_eos")),
        **own,
    )


def sampling_options(body: SamplingBody, request: Request, **own: Any) -> Options:
    return reply_options(
        body,
        request,
        seed=body.seed,
        temperature=body.temperature,
        top_k=body.top_k,
        top_p=body.top_p,
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        **own,
    )


def _loop_rule(body: ReplyBody, by_default: bool) -> LoopRule | None:
    if not (asked := body.repetition_detection):
        return LoopRule() if (by_default if body.end_loops is None else body.end_loops) else None
    rule = LoopRule(max(1, asked.min_pattern_size), asked.max_pattern_size, asked.min_count, tokens=0)
    return rule if rule.longest else None
