"""From a validated body to requests for the engine."""

import asyncio
import secrets
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from gemma_engine.errors import RequestError
from gemma_engine.spec import ModelCard, Request, Sampling
from serve_app.api.schemas import GenerationBody

INLINE_CHARACTERS = 4096  # tokenised faster than a thread could be handed the work

T = TypeVar("T")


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


async def tokenise(work: Callable[[], T], characters: int) -> T:
    """Do long work on a thread, so that other clients' streams keep flowing."""
    return work() if characters <= INLINE_CHARACTERS else await asyncio.to_thread(work)


def make_request(
    card: ModelCard,
    body: GenerationBody,
    prompt: tuple[int, ...],
    max_tokens: int | None,
    default_max_tokens: int,
    **readouts: Any,
) -> Request:
    if max_tokens is None:
        max_tokens = max(1, min(default_max_tokens, card.context - len(prompt)))
    card.check_prompt(prompt, max_tokens)
    return Request(
        id=uuid.uuid4().hex,
        prompt=prompt,
        max_tokens=max_tokens,
        sampling=_sampling(card, body),
        # Chosen here rather than by a replica, so that any replica would give the same reply.
        seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
        ignore_eos=body.ignore_eos,
        **readouts,
    )


def _sampling(card: ModelCard, body: GenerationBody) -> Sampling:
    top_k = card.sampling.top_k if body.top_k is None else body.top_k
    return Sampling(
        temperature=card.sampling.temperature if body.temperature is None else body.temperature,
        top_k=top_k if 0 < top_k < card.vocab_size else 0,
        top_p=card.sampling.top_p if body.top_p is None else body.top_p,
    )
