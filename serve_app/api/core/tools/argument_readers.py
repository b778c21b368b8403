"""A call's arguments, as they arrive, as JSON. Each reader takes a character and gives the JSON for it."""

import json

# What stands for a model's own markers in the text that is read. No token spells a lone surrogate.
OPEN = "\ud801"
CLOSE = "\ud802"
QUOTE = "\ud803"


class JsonReader:
    def __init__(self) -> None:
        self.depth = 0  # the arguments end when it is back at 0
        self._in_string = self._escaped = False

    def read(self, character: str) -> str:
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        else:
            self._in_string = character == '"'
            self.depth += (character == "{") - (character == "}")
        return character


class BareReader:
    """For the notation of `bare_notation`."""

    def __init__(self) -> None:
        self._brackets: list[str] = []
        self._closer: str | None = None  # of the string or the bare key that it is in
        self._expects_key = False

    @property
    def depth(self) -> int:
        return len(self._brackets)

    def read(self, character: str) -> str:
        if character == self._closer:
            self._closer = None
            return '"' if character == QUOTE else '": '
        if self._closer:
            return _escaped(character)
        expects_key = self._expects_key
        self._expects_key = False
        if character == QUOTE:
            self._closer = QUOTE
            return '"'
        if expects_key and character != "}":
            self._closer = ":"
            return '"' + _escaped(character)
        if character in "{[":
            self._brackets.append(character)
        elif character in "}]":
            self._brackets.pop()
        self._expects_key = character in "{," and self._brackets[-1] == "{"
        return f"{character} " if character in ",:" else character


def _escaped(character: str) -> str:
    return json.dumps(character, ensure_ascii=False)[1:-1]
