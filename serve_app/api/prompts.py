"""From a validated body to requests for the engine."""

import hashlib
import secrets
import uuid
from dataclasses import replace
from typing import Any

from gemma_engine.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.spec import Guidance, Penalties, Request, Sampling
from serve_app.api import lens
from serve_app.api.schemas import GenerationBody

INLINE_CHARACTERS = 4096  # tokenised faster than a thread could be handed the work


def check_length(card: ModelCard, characters: int, param: str) -> None:
    """Refuse text that cannot fit however it is tokenised, without spending the time to tokenise it."""
    fewest_tokens = characters // card.tokenizer.max_token_bytes
    if fewest_tokens > card.context:
        raise RequestError(
            f"the context holds {card.context} tokens, but the prompt needs at least {fewest_tokens} "
            f"for its {characters} characters",
            param,
            "context_length_exceeded",
        )


def cache_scope(client: bytes, salt: str) -> bytes:
    return hashlib.sha256(client + b" " + salt.encode()).digest()


def make_requests(
    card: ModelCard,
    body: GenerationBody,
    client: bytes,
    prompt: tuple[int, ...],
    *,
    max_tokens: int | None,
    default_max_tokens: int,
    negative_prompt: tuple[int, ...] | None,
    **fields: Any,
) -> list[Request]:
    """The `n` sequences of one prompt. `client` stands for the API key."""
    watch = lens.watch_for(card, body.lens, len(prompt)) if body.lens else None
    if max_tokens is None:
        room = card.context - max(len(prompt), len(negative_prompt or ()))
        if watch:
            room = min(room, lens.longest_reply(watch, len(prompt), body.n))
        max_tokens = max(1, min(max(default_max_tokens, body.min_tokens), room))
    if body.min_tokens > max_tokens:
        raise RequestError(
            f"min_tokens is {body.min_tokens}, but the reply may have only {max_tokens}", "min_tokens"
        )
    request = Request(
        id=uuid.uuid4().hex,
        prompt=prompt,
        max_tokens=max_tokens,
        sampling=_sampling(card, body),
        # Chosen here rather than by a replica, so that any replica would give the same reply.
        seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
        ignore_eos=body.ignore_eos,
        min_tokens=body.min_tokens,
        penalties=Penalties(body.presence_penalty, body.frequency_penalty, body.repetition_penalty),
        logit_bias=tuple({int(token): bias for token, bias in body.logit_bias.items()}.items()),
        guidance=None if negative_prompt is None else Guidance(body.guidance_scale, negative_prompt),
        watch=watch,
        interventions=lens.interventions_for(card, body.interventions),
        cache_scope=cache_scope(client, body.cache_salt),
        **fields,
    )
    card.check(request)
    return [
        replace(request, id=f"{request.id}-{choice}", seed=request.seed + (choice << 64))
        for choice in range(body.n)
    ]


def _sampling(card: ModelCard, body: GenerationBody) -> Sampling:
    top_k = card.sampling.top_k if body.top_k is None else body.top_k
    return Sampling(
        temperature=card.sampling.temperature if body.temperature is None else body.temperature,
        top_k=top_k if 0 < top_k < card.vocab_size else 0,
        top_p=card.sampling.top_p if body.top_p is None else body.top_p,
        min_p=body.min_p,
    )
