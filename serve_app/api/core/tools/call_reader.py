"""Splits a reply that follows `reply_grammar`, as it arrives, into text and calls."""

import re
from collections.abc import Callable, Iterator, Sequence

from gemma_engine.text import Tokenizer
from serve_app.api.core.events import CallArguments, CallStart, Text
from serve_app.api.core.tools.argument_readers import CLOSE, OPEN, QUOTE, BareReader, JsonReader
from serve_app.api.core.tools.tagged_notation import TaggedReader
from serve_app.api.core.tools.toolset import OUR_CALLS, Tool

Reader = BareReader | JsonReader | TaggedReader


class CallReader:
    def __init__(
        self,
        tokenizer: Tokenizer,
        call_id: Callable[[int], str],
        calls_only_at_start: bool,
        tools: Sequence[Tool] = (),
    ) -> None:
        own = tokenizer.calls
        syntax = tokenizer.calls or OUR_CALLS
        self.calls = 0
        # The text that it reads must have these in place of those tokens.
        self.stand_ins = dict(
            zip(map(tokenizer.special_id, own.markers if own else ()), (OPEN, CLOSE, QUOTE), strict=False)
        )
        self._open = OPEN if own else syntax.open
        self._lead = (syntax.after_text or syntax.separator) if own else ""  # between text and a call
        self._header = re.compile(
            rf"{self._open}{re.escape(syntax.before_name)}([\w.-]+){re.escape(syntax.after_name)}"
            + ("" if syntax.has_tags else r"(?=\{)")
        )
        self._syntax = syntax
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self._arguments: Reader | None = None
        self._call_id = call_id
        self._calls_only_at_start = calls_only_at_start
        self._is_answer = False
        self._held = ""

    @property
    def is_inside_call(self) -> bool:
        return self._arguments is not None or self._open in self._held

    @property
    def cut_call(self) -> int | None:
        """The number of the call whose arguments have begun and not ended."""
        return self.calls - 1 if self._arguments else None

    def read(self, text: str, is_last: bool) -> Iterator[Text | CallStart | CallArguments]:
        self._held += text
        while self._held:
            if self._arguments:
                if arguments := self._read_arguments(self._arguments):
                    yield CallArguments(self.calls - 1, arguments)
            elif not self.calls and (length := self._text_length(is_last)):
                yield Text(self._take(length))
            elif header := self._header.search(self._held):
                self._take(header.end())
                self.calls += 1
                self._arguments = self._reader_for(header[1])
                yield CallStart(self.calls - 1, self._call_id(self.calls - 1), header[1])
            else:
                return

    def _reader_for(self, name: str) -> Reader:
        if self._syntax.has_tags:
            return TaggedReader(self._schemas.get(name, {}))
        return BareReader() if self._syntax.quote else JsonReader()

    def _take(self, length: int) -> str:
        taken = self._held[:length]
        self._held = self._held[length:]
        return taken

    def _text_length(self, is_last: bool) -> int:
        """How much of what is held cannot belong to a call."""
        held = self._held
        opening = self._lead + self._open
        self._is_answer |= self._calls_only_at_start and not self._open.startswith(held[: len(self._open)])
        if self._open in held and not self._is_answer:
            return len(held.partition(self._open)[0].removesuffix(self._lead))
        tails = range(max(0, len(held) - len(opening)), 0 if is_last or self._is_answer else len(held))
        return next((tail for tail in tails if opening.startswith(held[tail:])), len(held))

    def _read_arguments(self, reader: Reader) -> str:
        pieces = []
        for character in self._held:
            pieces.append(reader.read(character))
            if not reader.depth:
                self._arguments = None
                break
        self._take(len(pieces))
        return "".join(pieces)
