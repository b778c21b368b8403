"""What the generations of Gemma share in their tokenizers."""

from collections.abc import Iterable
from dataclasses import replace

from gemma_engine.text import Tokenizer
from gemma_engine.text.chat import ChatFormat
from gemma_engine.text.markup import Markup
from gemma_engine.text.template import JinjaFormat
from gemma_engine.text.vocabulary import Vocabulary

BOS = "<bos>"


def gemma_tokenizer(
    vocabulary: Vocabulary,
    turn_markers: Iterable[str],
    chat_format: ChatFormat,
    markup: Markup = Markup(),
) -> Tokenizer:
    """Gemma needs its BOS, whatever a tokenizer's files or a fine-tune's template say."""
    for marker in (BOS, *turn_markers):
        if marker not in vocabulary.specials:
            raise ValueError(f"it has no {marker}, so it is not Gemma's")
    return Tokenizer(vocabulary, vocabulary.specials[BOS], chat_format, markup)


def gemma_format(template: JinjaFormat) -> JinjaFormat:
    return replace(
        template, variables={"bos_token": BOS, "eos_token": "<eos>", **template.variables}, start=BOS
    )
