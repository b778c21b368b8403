"""The `logprobs` object of a completion."""

from collections.abc import Iterable
from typing import Any

from gemma_engine.text import Tokenizer
from gemma_engine.text.tokenizer import utf8_decoder
from gemma_engine.types import Logprob
from serve_app.api.core.logprobs import spell


class LogprobTable:
    """Four arrays with an entry for each token. Offsets count characters from the start of `text`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = utf8_decoder()
        self._offset = 0
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def extend(self, entries: Iterable[tuple[int, Logprob | None]]) -> None:
        for token, logprob in entries:
            value, top = (logprob.value, self._top(token, logprob)) if logprob else (None, None)
            self._rows.append((spell(self._tokenizer, token), value, top, self._offset))
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))

    def continue_at(self, offset: int) -> None:
        """The next token starts a new text, at this offset."""
        self._decoder.reset()
        self._offset = offset

    def take(self) -> dict[str, Any]:
        rows = self._rows
        self._rows = []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _top(self, chosen: int, logprob: Logprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that are spelt alike, one goes by its id."""
        owners = {spell(self._tokenizer, chosen): chosen}
        top = {}
        for token, value in (dict(logprob.top) | {chosen: logprob.value}).items():
            spelling = spell(self._tokenizer, token)
            top[spelling if owners.setdefault(spelling, token) == token else f"token_id:{token}"] = value
        return top
