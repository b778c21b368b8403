"""One reply's tokens to text, as they arrive."""

from collections.abc import Mapping, Sequence

from gemma_engine.text.masking import check_unicode
from gemma_engine.text.tokenizer import Tokenizer, utf8_decoder


class TextStream:
    """Holds back the bytes of an unfinished character, and text that may be the start of a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), stand_ins: Mapping[int, str] = {}
    ) -> None:
        """`stand_ins` are read in place of those tokens' spellings, which ordinary tokens could spell too."""
        for string in stop:
            check_unicode(string, "stop")
        self.stopped = False  # a stop string matched, and the reply is over
        self._tokenizer = tokenizer
        self._stand_ins = stand_ins
        self._stops = [string for string in stop if string]
        self._decoder = utf8_decoder()
        self._held = ""

    def push(self, token: int) -> str:
        """Add a token, and return the text that is now safe to send."""
        if self.stopped:
            return ""
        text = self._held + (
            self._stand_ins.get(token) or self._decoder.decode(self._tokenizer.token_bytes(token))
        )
        if matches := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        safe = min((_start_of_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """End the reply, and return the text held back. Half a character is dropped, not sent as U+FFFD."""
        held, self._held = self._held, ""
        return held


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts; the length of `text` if there is none."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
