"""From prompts and options to requests for the engine."""

import secrets
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, TypeVar

from gemma_engine.chat_prompt import ChatPrompt
from gemma_engine.core.card import ModelCard
from gemma_engine.core.checks import check_prompt, check_request, longest_fitting_reply
from gemma_engine.errors import ContextError, RequestError
from gemma_engine.readouts.vectors import encode_truncated
from gemma_engine.types import Guidance, Penalties, Request, Sampling
from serve_app.api.core.lens import (
    check_cells,
    interventions_for,
    longest_reply,
    watches_for,
    workspace_off_for,
)
from serve_app.api.core.options import Options

Overridable = TypeVar("Overridable", Sampling, Penalties)

INLINE_CHARACTERS = 4096  # tokenised faster than a thread could be handed the work


def check_length(card: ModelCard, characters: int, param: str) -> None:
    """Refuse text that cannot fit however it is tokenised, without spending the time to tokenise it."""
    fewest_tokens = characters // card.tokenizer.max_token_bytes
    if fewest_tokens > card.context:
        reason = f"the prompt needs at least {fewest_tokens} for its {characters} characters"
        raise ContextError(card.context, reason, param, fewest_tokens)


def fitting_prompt(
    card: ModelCard, encode: Callable[[str], tuple[int, ...]], text: str, truncate_to: int | None, param: str
) -> tuple[int, ...]:
    """For a text that is only read. With `truncate_to`, it is cut to that many tokens, or to the context."""
    if truncate_to is not None:
        most = truncated_length(card, truncate_to)
        prompt = encode_truncated(card.tokenizer, card.embedder, encode, text, most, param)
    else:
        check_length(card, len(text), param)
        prompt = encode(text)
    check_fits(card, prompt, param)
    return prompt


def truncated_length(card: ModelCard, truncate_to: int) -> int:
    return truncate_to if 0 < truncate_to < card.context else card.context


def check_fits(card: ModelCard, prompt: tuple[int, ...], param: str) -> None:
    if len(prompt) > card.context:
        reason = f"{param} has {len(prompt)}: split it, or send truncate_prompt_tokens"
        raise ContextError(card.context, reason, param, len(prompt))
    check_prompt(card, prompt, 0, param)


def make_requests(
    card: ModelCard,
    options: Options,
    prompts: Sequence[ChatPrompt],
    negative_prompt: ChatPrompt | None,
    grammar: str | None,
) -> list[Request]:
    """The `n` sequences of each prompt."""
    if options.output_format and any(options.stop):
        raise RequestError("stop could cut a structured reply short: leave it out", "stop")
    if options.output_format and not options.stop_tokens <= card.stop_tokens:
        raise RequestError(
            "stop_token_ids could cut a structured reply short: leave it out", "stop_token_ids"
        )
    guidance = None
    if negative_prompt:
        guidance = Guidance(options.guidance_scale, negative_prompt.tokens, negative_prompt.spans)
    template = Request(
        id="",
        prompt=(),
        max_tokens=0,
        sampling=_sampling(card, options),
        ignore_eos=options.ignore_eos,
        stop_tokens=options.stop_tokens,
        min_tokens=options.min_tokens,
        penalties=_penalties(card, options),
        logit_bias=tuple(options.logit_bias.items()),
        grammar=grammar,
        thinking_budget=options.thinking_budget,
        guidance=guidance,
        interventions=interventions_for(card, options.interventions),
        workspace_off=options.workspace_off and workspace_off_for(card, options.workspace_off, options.lens),
        cache_scope=options.cache_scope,
        logprobs=options.logprobs,
        prompt_logprobs=options.prompt_logprobs,
        adapter=card.adapter,
    )
    texts = [prompt.tokens for prompt in prompts]
    watches = watches_for(card, options.lens, texts) if options.lens else []
    longest = max(card.defaults.max_tokens or options.default_max_tokens or card.context, options.min_tokens)
    if watches:
        longest = min(longest, longest_reply(watches, texts, options.n))

    given_seed = card.defaults.seed if options.seed is None else options.seed
    requests = []
    for prompt, watch in zip_longest(prompts, watches):
        room = card.context - max(len(prompt.tokens), len(negative_prompt.tokens) if negative_prompt else 0)
        limit = min(max(1, longest) if options.max_tokens is None else options.max_tokens, max(1, room))
        media = {**prompt.media, **negative_prompt.media} if negative_prompt else prompt.media
        request = replace(
            template, prompt=prompt.tokens, spans=prompt.spans, media=media, max_tokens=limit, watch=watch
        )
        if options.max_tokens is None:
            request = replace(request, max_tokens=max(1, longest_fitting_reply(card, request)))
        if options.min_tokens > request.max_tokens:
            message = f"min_tokens is {options.min_tokens}, but the reply may have only {request.max_tokens}"
            raise RequestError(message, "min_tokens")
        check_request(card, request)
        # Chosen here rather than by a replica, so that any replica would give the same reply.
        seed = secrets.randbits(64) if given_seed is None else given_seed % 2**64
        requests += [replace(request, id=uuid.uuid4().hex, seed=seed + (n << 64)) for n in range(options.n)]
    check_cells(requests)
    return requests


def _sampling(card: ModelCard, options: Options) -> Sampling:
    top_k = card.defaults.sampling.top_k if options.top_k is None else options.top_k
    return _overridden(
        card.defaults.sampling,
        temperature=options.temperature,
        top_k=top_k if 0 < top_k < card.vocab_size else 0,
        top_p=options.top_p,
        min_p=options.min_p,
    )


def _penalties(card: ModelCard, options: Options) -> Penalties:
    penalties = _overridden(
        card.defaults.penalties,
        presence=options.presence_penalty,
        frequency=options.frequency_penalty,
        repetition=options.repetition_penalty,
    )
    if options.penalty_window is None:
        return penalties
    return (
        replace(penalties, window=min(options.penalty_window, card.context))
        if options.penalty_window
        else Penalties()
    )


def _overridden(defaults: Overridable, **given: Any) -> Overridable:
    return replace(defaults, **{name: value for name, value in given.items() if value is not None})
