"""Cards for the fake engine that speak as Gemma 4 and Qwen do, with a token for each byte."""

from dataclasses import replace

from gemma_engine.loading import open_checkpoint
from gemma_engine.models import FAMILIES
from gemma_engine.text import Tokenizer
from gemma_engine.text.byte_vocabulary import ByteVocabulary
from gemma_engine.text.template import JinjaFormat
from tests.fake_engine import CARD


def card_with(tokenizer):
    return replace(CARD, tokenizer=tokenizer, context=8192, stop_tokens=frozenset({1, 50, 106}))


def gemma4_card(size="e2b"):
    return card_with(open_checkpoint(f"random:gemma-4-{size}").tokenizer)


def qwen_card(template, thinks=True):
    markup = FAMILIES["qwen3"].markup
    markers = markup.markers if thinks else markup.calls.markers
    specials = {"<|im_start|>": 105, "<|im_end|>": 106} | {piece: 10 + n for n, piece in enumerate(markers)}
    return card_with(Tokenizer(ByteVocabulary(specials), None, JinjaFormat(template, {}), markup))
