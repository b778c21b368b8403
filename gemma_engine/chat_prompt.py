"""A chat's prompt, with a span for each view of its images and each clip of its recordings. Needs no JAX."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import ContextError, RequestError
from gemma_engine.images import Picture, check_pictures
from gemma_engine.images.views import views_of
from gemma_engine.models import HEARINGS, VISIONS
from gemma_engine.text import ChatOptions, Message
from gemma_engine.text.chat import AUDIO, IMAGE, MARKS, SOFT_TOKENS
from gemma_engine.types import Medium, Sound, Span, View

# A prompt keeps so many bytes of pixels. Its later pictures stay in their files, for a replica to decode.
PIXEL_BYTES = 32 << 20


class ChatPrompt(NamedTuple):
    tokens: tuple[int, ...]
    spans: tuple[Span, ...] = ()
    media: Mapping[bytes, Medium] = {}  # as in `Request`


class _Filling(NamedTuple):
    """Of one span."""

    digest: bytes
    medium: Medium
    num_tokens: int
    placeholder: str


_Shown = tuple[str, list[_Filling]]  # what stands for an attachment, with `SOFT_TOKENS` for each filling


def encode_chat(
    card: ModelCard,
    messages: Sequence[Message],
    attachments: Sequence[Picture | Sound],
    options: ChatOptions,
    reply_so_far: Message | None = None,
    param: str = "messages",
    cache_scope: bytes = b"",
    hold: Callable[[int], None] = lambda _: None,
) -> ChatPrompt:
    """The messages have `IMAGE` or `AUDIO` in the place of each. Whatever headers can tell is refused first.

    After each picture, `hold` is told the bytes of pixels that are kept. It may raise, to stop the work.
    """
    if not attachments:
        return ChatPrompt(card.tokenizer.encode_chat(messages, options, reply_so_far))
    pictures = [each for each in attachments if isinstance(each, Picture)]
    sounds = [each for each in attachments if isinstance(each, Sound)]
    if pictures:
        check_pictures(card, pictures, param)
    if (tokens := sum(count_sound_tokens(card, sound, param) for sound in sounds)) > card.context:
        raise ContextError(
            card.context, f"the audio alone needs {tokens}: send less, or transcribe it", param, tokens
        )

    rendered = _with_marks(card, card.tokenizer.render_chat(messages, options, reply_so_far))
    for mark, given, name in ((IMAGE, pictures, "images"), (AUDIO, sounds, "recordings")):
        if (count := rendered.count(mark)) != len(given):
            raise RequestError(f"the model's chat template shows {count} of the {len(given)} {name}", param)

    shown = {IMAGE: _seen(card, pictures, cache_scope, param, hold), AUDIO: _heard(card, sounds, param)}
    parts = MARKS.split(rendered)
    fillings = []
    for index in range(1, len(parts), 2):
        parts[index], own = next(shown[parts[index]])
        fillings += own
    return _with_spans(card, "".join(parts), fillings)


def count_sound_tokens(card: ModelCard, sound: Sound, param: str) -> int:
    hearing = HEARINGS[card.require_audio_tower(param).kind]
    return sum(hearing.count_tokens(clip.size) for clip in sound.clips)


def _with_marks(card: ModelCard, rendered: str) -> str:
    """In place of the markers that a template has written for them."""
    if card.tower:
        rendered = rendered.replace(VISIONS[card.tower.kind].marker, IMAGE)
    if card.audio_tower:
        rendered = rendered.replace(HEARINGS[card.audio_tower.kind].marker, AUDIO)
    return rendered


def _seen(
    card: ModelCard, pictures: Sequence[Picture], scope: bytes, param: str, hold: Callable[[int], None]
) -> Iterator[_Shown]:
    tower = card.require_tower(param)
    placeholder = VISIONS[tower.kind].placeholder
    known: dict[bytes, Medium] = {}
    pixel_bytes = 0
    for number, picture in enumerate(pictures, 1):
        layout, views = views_of(tower, picture, scope, f"image {number}", param, PIXEL_BYTES - pixel_bytes)
        kept = sum(len(view.data) for digest, view in views if isinstance(view, View) and digest not in known)
        hold(kept)
        pixel_bytes += kept
        fillings = [
            _Filling(digest, known.setdefault(digest, view), count, placeholder)
            for (digest, view), count in zip(views, layout.tokens, strict=True)
        ]
        yield layout.text, fillings


def _heard(card: ModelCard, sounds: Sequence[Sound], param: str) -> Iterator[_Shown]:
    hearing = HEARINGS[card.require_audio_tower(param).kind]
    for sound in sounds:
        fillings = [
            _Filling(clip.digest(), clip, hearing.count_tokens(clip.size), hearing.marker)
            for clip in sound.clips
        ]
        yield hearing.clip_text * len(fillings), fillings


def _with_spans(card: ModelCard, text: str, fillings: Sequence[_Filling]) -> ChatPrompt:
    first, *others = map(card.tokenizer.encode_rendered, text.split(SOFT_TOKENS))
    tokens = list(first)
    spans = []
    for filling, after in zip(fillings, others, strict=True):
        placeholder = card.tokenizer.token_id(filling.placeholder) or 0
        spans.append(Span(len(tokens), len(tokens) + filling.num_tokens, filling.digest))
        tokens += [placeholder if placeholder < card.vocab_size else 0] * filling.num_tokens
        tokens += after
    return ChatPrompt(tuple(tokens), tuple(spans), {each.digest: each.medium for each in fillings})
