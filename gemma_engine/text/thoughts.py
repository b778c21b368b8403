"""Tells a reply's thinking from its answer, a token at a time."""

from collections.abc import Sequence

from gemma_engine.text.tokenizer import Tokenizer, utf8_decoder


class ThoughtReader:
    """Leaves out what the template would put back, so that a reply that is sent again has the same tokens."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        assert tokenizer.thoughts
        self.tokens = 0  # of thinking, with its markers
        self.is_open = leaves_thought_open(tokenizer, prompt)
        self._tokenizer = tokenizer
        self._syntax = tokenizer.thoughts
        self._open, self._close = map(tokenizer.special_id, (self._syntax.open, self._syntax.close))
        self._decoder = utf8_decoder()
        self._text = ""
        self._label = ""  # what is yet to come of it
        self._gap = b""

    def push(self, token: int) -> bool:
        """Whether the token is the thought's, and not the answer's."""
        spelling = self._tokenizer.token_bytes(token)
        if token == self._open:
            self.is_open = True
            self._label = self._syntax.label
        elif token == self._close:
            self.is_open = False
            self._text = self._text.removesuffix("\n")
            self._gap = self._syntax.gap.encode()
        elif self.is_open:
            text = self._decoder.decode(spelling)
            while text and text[0] == self._label[:1]:
                text = text[1:]
                self._label = self._label[1:]
            if text:
                self._text += text
                self._label = ""
        elif self._gap and self._gap.startswith(spelling):
            self._gap = self._gap.removeprefix(spelling)
        else:
            self._gap = b""
            return False
        self.tokens += 1
        return True

    def take(self) -> str:
        """The thinking that is now safe to send. A last newline waits, since it may belong to the marker."""
        safe = self._text.removesuffix("\n") if self.is_open else self._text
        self._text = self._text[len(safe) :]
        return safe


def leaves_thought_open(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    assert tokenizer.thoughts
    ends = [tokenizer.special_id(marker) for marker in (tokenizer.thoughts.open, tokenizer.thoughts.close)]
    return next((token for token in reversed(prompt) if token in ends), None) == ends[0]
