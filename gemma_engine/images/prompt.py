"""A chat's prompt, with a span for each view of each of its images."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import ContextError, RequestError
from gemma_engine.images.decoding import Picture, read_size
from gemma_engine.images.views import views_of
from gemma_engine.models import VISIONS
from gemma_engine.text import ChatOptions, Message
from gemma_engine.text.chat import IMAGE, SOFT_TOKENS
from gemma_engine.types import Span, TowerConfig, UndecodedView, View

MAX_IMAGES = 64  # these two for one prompt
MAX_TOTAL_PIXELS = 400_000_000


class ChatPrompt(NamedTuple):
    tokens: tuple[int, ...]
    spans: tuple[Span, ...] = ()
    media: Mapping[bytes, View | UndecodedView] = {}  # as in `Request`


def encode_chat(
    card: ModelCard,
    messages: Sequence[Message],
    pictures: Sequence[Picture],
    options: ChatOptions,
    reply_so_far: Message | None = None,
    param: str = "messages",
    cache_scope: bytes = b"",
) -> ChatPrompt:
    """The messages have `IMAGE` in the place of each picture. Whatever headers can tell is refused first."""
    tokenizer = card.tokenizer
    if not pictures:
        return ChatPrompt(tokenizer.encode_chat(messages, options, reply_so_far))
    tower = card.require_tower(param)
    vision = VISIONS[tower.kind]
    _check_headers(card, tower, pictures, param)
    rendered = tokenizer.render_chat(messages, options, reply_so_far)
    text, *rests = rendered.replace(vision.marker, IMAGE).split(IMAGE)
    if len(rests) != len(pictures):
        raise RequestError(
            f"the model's chat template shows {len(rests)} of the {len(pictures)} images", param
        )

    media: dict[bytes, View | UndecodedView] = {}
    counts: list[tuple[bytes, int]] = []  # of soft tokens, after each view's digest
    for (name, picture), rest in zip(_named(pictures), rests, strict=True):
        layout, views = views_of(tower, picture, cache_scope, name, param)
        for (digest, view), count in zip(views, layout.tokens, strict=True):
            media.setdefault(digest, view)
            counts.append((digest, count))
        text += layout.text + rest

    placeholder = tokenizer.token_id(vision.placeholder) or 0
    if placeholder >= card.vocab_size:
        placeholder = 0
    first, *others = map(tokenizer.encode_rendered, text.split(SOFT_TOKENS))
    tokens = list(first)
    spans = []
    for (digest, count), after in zip(counts, others, strict=True):
        spans.append(Span(len(tokens), len(tokens) + count, digest))
        tokens += [placeholder] * count
        tokens += after
    return ChatPrompt(tuple(tokens), tuple(spans), media)


def _check_headers(card: ModelCard, tower: TowerConfig, pictures: Sequence[Picture], param: str) -> None:
    if len(pictures) > MAX_IMAGES:
        raise RequestError(f"there are {len(pictures)} images, and the limit is {MAX_IMAGES}", param)
    sizes = [read_size(picture, name, param) for name, picture in _named(pictures)]
    if sum(map(math.prod, sizes)) > MAX_TOTAL_PIXELS:
        message = (
            f"the images have more than the limit of {MAX_TOTAL_PIXELS:,} pixels in all: scale them down"
        )
        raise RequestError(message, param, "image_too_large")
    layouts = (
        VISIONS[tower.kind].layout(tower, size, each.detail)
        for size, each in zip(sizes, pictures, strict=True)
    )
    if (tokens := sum(sum(layout.tokens) for layout in layouts)) > card.context:
        message = (
            f"the context holds {card.context} tokens, but the images alone need {tokens}: "
            "send fewer, or a lower detail"
        )
        raise ContextError(message, param, tokens, card.context)


def _named(pictures: Sequence[Picture]) -> Iterator[tuple[str, Picture]]:
    return ((f"image {number}", picture) for number, picture in enumerate(pictures, 1))
