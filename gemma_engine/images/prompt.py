"""A chat's prompt, with a span for each view of each of its images."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import ContextError, RequestError
from gemma_engine.images.decoding import Header, Picture, read_header
from gemma_engine.images.views import views_of
from gemma_engine.models import VISIONS
from gemma_engine.text import ChatOptions, Message
from gemma_engine.text.chat import IMAGE, SOFT_TOKENS
from gemma_engine.types import Span, TowerConfig, UndecodedView, View

MAX_IMAGES = 64  # these two for one prompt
MAX_TOTAL_PIXELS = 400_000_000
# A prompt keeps so many bytes of pixels. Its later pictures stay in their files, for a replica to decode.
PIXEL_BYTES = 32 << 20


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
    hold: Callable[[int], None] = lambda _: None,
) -> ChatPrompt:
    """The messages have `IMAGE` in the place of each picture. Whatever headers can tell is refused first.

    After each picture, `hold` is told the bytes of pixels that are kept. It may raise, to stop the work.
    """
    tokenizer = card.tokenizer
    if not pictures:
        return ChatPrompt(tokenizer.encode_chat(messages, options, reply_so_far))
    tower = card.require_tower(param)
    vision = VISIONS[tower.kind]
    check_pictures(card, pictures, param)
    rendered = tokenizer.render_chat(messages, options, reply_so_far)
    text, *rests = rendered.replace(vision.marker, IMAGE).split(IMAGE)
    if len(rests) != len(pictures):
        raise RequestError(
            f"the model's chat template shows {len(rests)} of the {len(pictures)} images", param
        )

    media: dict[bytes, View | UndecodedView] = {}
    counts: list[tuple[bytes, int]] = []  # of soft tokens, after each view's digest
    pixel_bytes = 0
    for (name, picture), rest in zip(_named(pictures), rests, strict=True):
        layout, views = views_of(tower, picture, cache_scope, name, param, PIXEL_BYTES - pixel_bytes)
        kept = sum(len(view.data) for digest, view in views if isinstance(view, View) and digest not in media)
        hold(kept)
        pixel_bytes += kept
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


def check_pictures(card: ModelCard, pictures: Sequence[Picture], param: str) -> int:
    """From their headers alone. Gives the most memory that decoding any of them takes."""
    tower = card.require_tower(param)
    if len(pictures) > MAX_IMAGES:
        raise RequestError(f"there are {len(pictures)} images, and the limit is {MAX_IMAGES}", param)
    headers = [read_header(picture, name, param) for name, picture in _named(pictures)]
    if sum(math.prod(header.size) for header in headers) > MAX_TOTAL_PIXELS:
        message = (
            f"the images have more than the limit of {MAX_TOTAL_PIXELS:,} pixels in all: scale them down"
        )
        raise RequestError(message, param, "image_too_large")
    tokens = sum(map(partial(count_tokens, tower), pictures, headers))
    if tokens > card.context:
        reason = f"the images alone need {tokens}: send fewer, or a lower detail"
        raise ContextError(card.context, reason, param, tokens)
    return max(header.decoding_bytes for header in headers)


def count_tokens(tower: TowerConfig, picture: Picture, header: Header) -> int:
    return sum(VISIONS[tower.kind].layout(tower, header.size, picture.detail).tokens)


def _named(pictures: Sequence[Picture]) -> Iterator[tuple[str, Picture]]:
    return ((f"image {number}", picture) for number, picture in enumerate(pictures, 1))
