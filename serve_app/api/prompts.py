"""From a validated body to requests for the engine."""

import hashlib
import secrets
import uuid
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.types import Guidance, Penalties, Request, Sampling
from serve_app.api.lens.fields import check_cells, interventions_for, longest_reply, watches_for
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
    prompts: Sequence[tuple[int, ...]],
    *,
    max_tokens: int | None,
    default_max_tokens: int,
    negative_prompt: tuple[int, ...] | None,
    **fields: Any,
) -> list[Request]:
    """The `n` sequences of each prompt. `client` stands for the API key."""
    template = Request(
        id="",
        prompt=(),
        max_tokens=0,
        sampling=_sampling(card, body),
        ignore_eos=body.ignore_eos,
        min_tokens=body.min_tokens,
        penalties=Penalties(body.presence_penalty, body.frequency_penalty, body.repetition_penalty),
        logit_bias=tuple({int(token): bias for token, bias in body.logit_bias.items()}.items()),
        guidance=None if negative_prompt is None else Guidance(body.guidance_scale, negative_prompt),
        interventions=interventions_for(card, body.interventions),
        cache_scope=cache_scope(client, body.cache_salt),
        **fields,
    )
    watches = watches_for(card, body.lens, prompts) if body.lens else []
    longest = max(default_max_tokens, body.min_tokens)
    if watches:
        longest = min(longest, longest_reply(watches, prompts, body.n))

    requests = []
    for prompt, watch in zip_longest(prompts, watches):
        room = card.context - max(len(prompt), len(negative_prompt or ()))
        limit = max(1, min(longest, room)) if max_tokens is None else max_tokens
        if body.min_tokens > limit:
            message = f"min_tokens is {body.min_tokens}, but the reply may have only {limit}"
            raise RequestError(message, "min_tokens")
        request = replace(template, prompt=prompt, max_tokens=limit, watch=watch)
        card.check(request)
        # Chosen here rather than by a replica, so that any replica would give the same reply.
        seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
        requests += [replace(request, id=uuid.uuid4().hex, seed=seed + (n << 64)) for n in range(body.n)]
    check_cells(requests)
    return requests


def _sampling(card: ModelCard, body: GenerationBody) -> Sampling:
    top_k = card.sampling.top_k if body.top_k is None else body.top_k
    return Sampling(
        temperature=card.sampling.temperature if body.temperature is None else body.temperature,
        top_k=top_k if 0 < top_k < card.vocab_size else 0,
        top_p=card.sampling.top_p if body.top_p is None else body.top_p,
        min_p=body.min_p,
    )
