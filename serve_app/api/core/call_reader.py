"""Splits a reply that follows `call_grammar`, as it arrives, into text and calls."""

import re
from collections.abc import Callable, Iterator

from serve_app.api.core.events import CallArguments, CallStart, Text
from serve_app.api.core.tools import OPEN

_HEADER = re.compile(OPEN + r'\{"name": "([^"]+)", "arguments": ')


class CallReader:
    def __init__(self, call_id: Callable[[int], str], calls_only_at_start: bool) -> None:
        self.calls = 0
        self._call_id = call_id
        self._calls_only_at_start = calls_only_at_start
        self._is_answer = False
        self._held = ""
        self._depth: int | None = None  # of braces in the arguments; None outside them
        self._in_string = self._escaped = False

    @property
    def is_inside_call(self) -> bool:
        return self._depth is not None or self._held.lstrip().startswith(OPEN)

    def read(self, text: str, is_last: bool) -> Iterator[Text | CallStart | CallArguments]:
        self._held += text
        while self._held:
            if self._depth is not None:
                yield CallArguments(self.calls - 1, self._take(self._arguments_length()))
            elif not self.calls and (length := self._text_length(is_last)):
                yield Text(self._take(length))
            elif header := _HEADER.search(self._held):
                self._take(header.end())
                self.calls, self._depth = self.calls + 1, 0
                yield CallStart(self.calls - 1, self._call_id(self.calls - 1), header[1])
            else:
                return

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _text_length(self, is_last: bool) -> int:
        """How much of what is held cannot belong to a call."""
        held = self._held
        self._is_answer |= self._calls_only_at_start and not OPEN.startswith(held[: len(OPEN)])
        if OPEN in held and not self._is_answer:
            return held.index(OPEN)
        tail = held.rfind("<")
        could_open = tail >= 0 and OPEN.startswith(held[tail:]) and not (is_last or self._is_answer)
        return tail if could_open else len(held)

    def _arguments_length(self) -> int:
        assert self._depth is not None
        for length, character in enumerate(self._held, 1):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if self._depth == 0:
                    self._depth = None
                    return length
        return len(self._held)
