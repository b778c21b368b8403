"""One request's token events, read as text."""

from collections.abc import Sequence

from gemma_engine.text.stream import TextStream
from gemma_engine.text.tokenizer import Tokenizer
from gemma_engine.types import FinishReason, TokenEvent


class Transcript:
    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self.tokens: list[int] = []  # the stop token included, though it is not in the text
        self.finish_reason: FinishReason | None = None
        self._stream = TextStream(tokenizer, stop)

    def read(self, event: TokenEvent) -> str:
        """The text that is now safe to send. A stop string ends the reply, however many tokens follow it."""
        text = ""
        for count, token in enumerate(event.tokens, 1):
            self.tokens.append(token)
            if not (event.finish_reason == "stop" and count == len(event.tokens)):
                text += self._stream.push(token)
            if self._stream.stopped:
                self.finish_reason = "stop"
                return text
        self.finish_reason = event.finish_reason
        return text + self._stream.flush() if event.finish_reason else text
