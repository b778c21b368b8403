"""One request's token events, read as text."""

from collections.abc import Mapping, Sequence

from gemma_engine.text.loops import LoopDetector, LoopRule
from gemma_engine.text.stream import TextStream
from gemma_engine.text.thoughts import ThoughtReader
from gemma_engine.text.tokenizer import Tokenizer
from gemma_engine.types import FinishReason, TokenEvent


class Transcript:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        chat_prompt: Sequence[int] = (),
        stand_ins: Mapping[int, str] = {},
        min_tokens: int = 0,
        loops: LoopRule | None = None,
    ) -> None:
        """After a chat's prompt, thinking goes to `thoughts`, where no stop string applies."""
        self.thoughts = ThoughtReader(tokenizer, chat_prompt) if chat_prompt and tokenizer.thoughts else None
        self.tokens: list[int] = []  # the stop token included, though it is not in the text
        self.finish_reason: FinishReason | None = None
        self.is_loop = False  # which has ended it
        self._loops = loops and LoopDetector(loops)
        self._stream = TextStream(tokenizer, stop, stand_ins)
        self._min_tokens = min_tokens

    @property
    def stop_string(self) -> str | None:
        return self._stream.stopped_by

    def read(self, event: TokenEvent) -> str:
        """The text that is now safe to send. A stop string ends the reply, however many tokens follow it."""
        text = ""
        for count, token in enumerate(event.tokens, 1):
            self.tokens.append(token)
            is_stop = event.finish_reason == "stop" and count == len(event.tokens)
            may_end = len(self.tokens) > self._min_tokens
            if not (is_stop or (self.thoughts and self.thoughts.push(token))):
                text += self._stream.push(token, may_stop=may_end)
            if self._stream.stopped:
                self.finish_reason = "stop"
                return text
            if self._loops and self._loops.push(token) and may_end and not is_stop:
                self.is_loop = True
                self.finish_reason = "length"
                return text + self._stream.flush()
        self.finish_reason = event.finish_reason
        return text + self._stream.flush() if event.finish_reason else text
