"""Prompts and conversations to token ids, and ids back to text."""

import codecs
import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gemma_engine.errors import RequestError
from gemma_engine.text.chat import ChatFormat, Message
from gemma_engine.text.vocabulary import Vocabulary

# Put inside a special token that a message spells, it hides that token while the chat is rendered and
# split. It is a lone surrogate, which no accepted text contains.
MASK = "\ud800"


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    supplied: int  # leading tokens that the caller did not send


class Tokenizer:
    """A vocabulary with its model's BOS rule and chat format. It can be pickled and shared by threads."""

    def __init__(self, vocabulary: Vocabulary, bos_token: int | None, chat_format: ChatFormat | None) -> None:
        self.bos_token = bos_token  # the id that a prompt must start with, if the model has one
        self.max_token_bytes = vocabulary.max_token_bytes
        self.special_tokens = frozenset(vocabulary.specials.values())
        self.digest = hashlib.sha256(repr((vocabulary.digest, bos_token, chat_format)).encode()).hexdigest()
        self._vocabulary = vocabulary
        self._chat_format = chat_format
        # The first character of each special token, even where two overlap.
        self._special_start = re.compile(f"(?={vocabulary.special_pattern.pattern}).", re.DOTALL)

    def encode(self, text: str) -> list[int]:
        """Encode raw text, adding nothing. A special token's spelling is that token."""
        check_unicode(text, "prompt")
        return self._vocabulary.encode(text)

    def encode_prompt(self, prompt: str | Sequence[int], add_special_tokens: bool = True) -> Prompt:
        """Encode a completion's prompt, and put the model's BOS first unless it is there already."""
        tokens = tuple(self.encode(prompt) if isinstance(prompt, str) else prompt)
        if add_special_tokens and self.bos_token is not None and tokens[:1] != (self.bos_token,):
            return Prompt((self.bos_token, *tokens), supplied=1)
        return Prompt(tokens, supplied=0)

    def encode_chat(self, messages: Sequence[Message], reply_so_far: str = "") -> tuple[int, ...]:
        """Encode a conversation up to where the assistant goes on. No message can forge a special token."""
        if self._chat_format is None:
            raise RequestError(
                "this model has no chat template: use /v1/completions, or an instruction-tuned model",
                "messages",
                "no_chat_template",
            )
        if not messages:
            raise RequestError("messages must hold at least one message", "messages")
        text = self._chat_format.render([self._mask(message) for message in messages])
        text += self._mask(Message("assistant", reply_so_far)).content
        if MASK not in text:
            return tuple(self._vocabulary.encode(text))
        spans = self._vocabulary.special_pattern.split(text)
        return tuple(self._vocabulary.encode_spans([span.replace(MASK, "") for span in spans]))

    def token_bytes(self, token: int) -> bytes:
        """Special tokens are spelt out; an id that the vocabulary lacks has no bytes."""
        return self._vocabulary.token_bytes(token)

    def token_id(self, piece: str) -> int | None:
        """The id of a piece, spelt as the vocabulary spells it."""
        return self._vocabulary.token_id(piece)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text that `TextStream` gives for these tokens: an unfinished last character is left out."""
        return utf8_decoder().decode(b"".join(map(self.token_bytes, tokens)))

    def _mask(self, message: Message) -> Message:
        check_unicode(message.content, "messages")
        return replace(message, content=self._special_start.sub(rf"\g<0>{MASK}", message.content))


def utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


def check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code_point = ord(text[error.start])
        raise RequestError(
            f"{param} holds U+{code_point:04X}, half of a surrogate pair: send valid Unicode", param
        ) from None
