"""Prompts and conversations to token ids, and ids back to text."""

import codecs
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from gemma_engine.errors import RequestError
from gemma_engine.text.chat import (
    FIXED_DATE,
    MARKS,
    THINKING_SWITCH,
    Call,
    ChatFormat,
    ChatOptions,
    Message,
    Preamble,
    Role,
)
from gemma_engine.text.markup import CallSyntax, Markup, ThoughtSyntax
from gemma_engine.text.masking import MASK, Masker, check_unicode
from gemma_engine.text.vocabulary import Vocabulary


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    supplied: int  # leading tokens that the caller did not send


class Tokenizer:
    """A vocabulary with its model's BOS rule and chat format. It can be pickled and shared by threads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        bos_token: int | None,
        chat_format: ChatFormat | None,
        markup: Markup = Markup(),
        preamble: Preamble = Preamble(),
    ) -> None:
        self.bos_token = bos_token  # the id that a prompt must start with, if the model has one
        self.max_token_bytes = vocabulary.max_token_bytes
        self.special_tokens = frozenset(vocabulary.specials.values())
        identity = vocabulary.digest, bos_token, chat_format, preamble
        self.digest = hashlib.sha256(repr(identity).encode()).hexdigest()
        self._vocabulary = vocabulary
        self.chat_format = chat_format
        self.preamble = preamble
        self._markup = markup
        self._mask = Masker(vocabulary)

    def with_format(self, chat_format: ChatFormat) -> "Tokenizer":
        return Tokenizer(self._vocabulary, self.bos_token, chat_format, self._markup, self.preamble)

    def with_preamble(self, preamble: Preamble) -> "Tokenizer":
        return Tokenizer(self._vocabulary, self.bos_token, self.chat_format, self._markup, preamble)

    @cached_property
    def thoughts(self) -> ThoughtSyntax | None:
        """How the model marks its thinking, if it has the tokens for that."""
        syntax = self._markup.thoughts
        return syntax if syntax and self._vocabulary.specials.keys() >= {syntax.open, syntax.close} else None

    @cached_property
    def thinks_by_default(self) -> bool | None:
        """None if its template has no switch for thinking."""
        default, on, off = (
            self._try_format([Message("user", "?")], ChatOptions(variables=variables))
            for variables in ({}, {THINKING_SWITCH: True}, {THINKING_SWITCH: False})
        )
        return default == on if self.thoughts and on != off else None

    @cached_property
    def calls(self) -> CallSyntax | None:
        """The family's own format for calls, if this model's template shows tools and uses that format."""
        syntax = self._markup.calls
        if not (syntax and self._vocabulary.specials.keys() >= set(syntax.markers)):
            return None
        call = Call("called", {"key": "value"})
        messages = [Message("user", "?"), Message("assistant", "", calls=[call]), Message("tool", "answered")]
        function = {"name": "declared", "description": "", "parameters": {"type": "object", "properties": {}}}
        text = self._try_format(messages, ChatOptions([{"type": "function", "function": function}]))
        parts = "declared", syntax.write(call.name, syntax.write_value(call.arguments)), "answered"
        return syntax if all(part in text for part in parts) else None

    def shows(self, role: Role) -> bool:
        """Whether its template puts a message of that role in the prompt."""
        return "(said)" in self._try_format([Message(role, "(said)")], ChatOptions())

    def encode(self, text: str) -> list[int]:
        """Encode raw text, adding nothing. A special token's spelling is that token."""
        check_unicode(text, "prompt")
        return self._vocabulary.encode(text)

    def encode_plain(self, text: str, param: str) -> list[int]:
        """Likewise, but a special token's spelling stays text."""
        check_unicode(text, param)
        return self._vocabulary.encode_plain(text)

    def encode_prompt(self, prompt: str | Sequence[int], add_special_tokens: bool = True) -> Prompt:
        """Encode a completion's prompt, and put the model's BOS first unless it is there already."""
        tokens = tuple(self.encode(prompt) if isinstance(prompt, str) else prompt)
        if add_special_tokens and self.bos_token is not None and tokens[:1] != (self.bos_token,):
            return Prompt((self.bos_token, *tokens), supplied=1)
        return Prompt(tokens, supplied=0)

    def encode_chat(
        self,
        messages: Sequence[Message],
        options: ChatOptions = ChatOptions(),
        reply_so_far: Message | None = None,
    ) -> tuple[int, ...]:
        """Encode a conversation up to where the assistant goes on. No message can forge a special token."""
        text = self.render_chat(messages, options, reply_so_far)
        check_unicode(text.replace(MASK, ""), "messages")
        return self.encode_rendered(text)

    def render_chat(
        self, messages: Sequence[Message], options: ChatOptions, reply_so_far: Message | None = None
    ) -> str:
        """Its messages are masked, and their images and recordings have yet to be spelt out."""
        if self.chat_format is None:
            raise RequestError(
                "this model has no chat template: use /v1/completions, or an instruction-tuned model",
                "messages",
                "no_chat_template",
            )
        if not messages:
            raise RequestError("messages must hold at least one message", "messages")
        options = replace(
            options,
            tools=self._mask(options.tools, "tools"),
            variables=self._mask(options.variables, "chat_template_kwargs"),
        )
        text = self.chat_format.render(self.preamble.before(list(map(self._prepared, messages))), options)
        return text + self._start_of_reply(
            text, options, self._prepared(reply_so_far or Message("assistant", ""))
        )

    def encode_rendered(self, text: str) -> tuple[int, ...]:
        if MASK not in text:
            return tuple(self._vocabulary.encode(text))
        spans = self._vocabulary.special_pattern.split(text)
        return tuple(self._vocabulary.encode_spans([span.replace(MASK, "") for span in spans]))

    def token_bytes(self, token: int) -> bytes:
        """Special tokens are spelt out; an id that the vocabulary lacks has no bytes."""
        return self._vocabulary.token_bytes(token)

    def special_id(self, marker: str) -> int:
        return self._vocabulary.specials[marker]

    def token_id(self, piece: str) -> int | None:
        """The id of a piece, spelt as the vocabulary spells it."""
        return self._vocabulary.token_id(piece)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text that `TextStream` gives for these tokens: an unfinished last character is left out."""
        return utf8_decoder().decode(b"".join(map(self.token_bytes, tokens)))

    def _prepared(self, message: Message) -> Message:
        """Some clients send a reply back with its thought still in front. Masking would make that text."""
        syntax = self.thoughts
        content = message.content
        if (
            syntax
            and message.role == "assistant"
            and content.startswith(syntax.open)
            and not message.thinking
        ):
            thought, _, content = content.removeprefix(syntax.open).partition(syntax.close)
            thought = thought.removeprefix(syntax.label).removesuffix("\n")
            message = replace(message, thinking=thought, content=content.removeprefix(syntax.gap))
        calls = [Call(*self._mask([call.name, call.arguments], "messages")) for call in message.calls]
        parts = MARKS.split(message.content)
        thinking, *parts[::2] = self._mask([message.thinking, *parts[::2]], "messages")
        return replace(message, content="".join(parts), thinking=thinking, calls=calls)

    def _start_of_reply(self, prompt: str, options: ChatOptions, reply: Message) -> str:
        """A template may have opened a thought, even one that has no switch."""
        if not (syntax := self.thoughts):
            return reply.content
        opening = syntax.open + syntax.label
        closing = f"\n{syntax.close}{syntax.gap}"
        is_open = prompt.endswith(opening)
        if not (is_open or reply.thinking):
            return reply.content
        is_over = reply.content or options.thinking is False
        return ("" if is_open else opening) + reply.thinking + (closing + reply.content if is_over else "")

    def _try_format(self, messages: Sequence[Message], options: ChatOptions) -> str:
        options = replace(options, today=FIXED_DATE)
        try:
            return self.chat_format.render(messages, options) if self.chat_format else ""
        except RequestError:
            return ""


def utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")(errors="replace")
