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
        self.stopped_by: str | None = None  # the stop string that has ended the reply
        self._tokenizer = tokenizer
        self._stand_ins = stand_ins
        self._stops = [string for string in stop if string]
        self._decoder = utf8_decoder()
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.stopped_by is not None

    def push(self, token: int, may_stop: bool = True) -> str:
        """Add a token, and return the text that is now safe to send."""
        if self.stopped:
            return ""
        text = self._held + (
            self._stand_ins.get(token) or self._decoder.decode(self._tokenizer.token_bytes(token))
        )
        # A match that lies wholly in what was held has been passed over already.
        found = ((text.find(stop, max(0, len(self._held) + 1 - len(stop))), stop) for stop in self._stops)
        if may_stop and (matches := [match for match in found if match[0] >= 0]):
            start, self.stopped_by = min(matches)
            self._held = ""
            return text[:start]
        safe = min((_start_of_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """End the reply, and return the text held back. Half a character is dropped, not sent as U+FFFD."""
        held = self._held
        self._held = ""
        return held


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts; the length of `text` if there is none."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
