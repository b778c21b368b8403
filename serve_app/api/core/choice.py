"""One of a request's replies: the engine's request for it, and the reading of its tokens as events."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from gemma_engine.chat_prompt import ChatPrompt
from gemma_engine.core.card import ModelCard
from gemma_engine.text import Transcript
from gemma_engine.types import FinishReason, Request, TokenEvent
from serve_app.api.core.admission import Admission
from serve_app.api.core.conversation.preparing import work_on
from serve_app.api.core.conversation.prompt import chat_prompt, negative_conversation, thought_after
from serve_app.api.core.conversation.truncation import FittedPrompt, fitted_prompt
from serve_app.api.core.conversation.turns import Conversation
from serve_app.api.core.errors import ApiError
from serve_app.api.core.events import End, Event, LensColumn, ScoredPrompt, ScoredToken, Text, Thinking
from serve_app.api.core.options import Options
from serve_app.api.core.reply_grammar import reply_grammar
from serve_app.api.core.requests import make_requests
from serve_app.api.core.tools.call_reader import CallReader


class Choice:
    def __init__(
        self,
        request: Request,
        card: ModelCard,
        options: Options,
        conversation: Conversation | None = None,
        dropped_turns: int = 0,
    ) -> None:
        tokenizer = card.tokenizer
        self.request = request
        self.cached_tokens = 0
        self.dropped_turns = dropped_turns
        self._pinned = options.lens.pinned if options.lens else []
        self._owes_prompt = request.prompt_logprobs
        # A structured answer may itself spell the tag that opens a call.
        may_call = conversation and conversation.toolset
        is_structured = options.output_format is not None
        self._calls = (
            CallReader(tokenizer, self._call_id, is_structured, may_call.tools) if may_call else None
        )
        stand_ins = self._calls.stand_ins if self._calls else {}
        self._asked_stops = options.stop
        # The model's own stop strings are a kind of end token, and must not cut a structured reply short.
        own_stops = () if is_structured or options.ignore_eos else card.defaults.stop
        self._transcript = Transcript(
            tokenizer,
            [*options.stop, *own_stops],
            request.prompt if conversation else (),
            stand_ins,
            options.min_tokens,
            options.loops,
        )
        self.thoughts = self._transcript.thoughts

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._transcript.finish_reason

    @property
    def completion_tokens(self) -> int:
        return len(self._transcript.tokens)

    def read(self, event: TokenEvent) -> Iterator[Event]:
        before = self.completion_tokens
        text = self._transcript.read(event)
        if self.finish_reason == "error":
            raise ApiError(500, event.error or "generation failed", code="generation_failed")
        self.cached_tokens = max(self.cached_tokens, event.cached_tokens)

        yield from self._scores(event, kept=self.completion_tokens - before)
        if watch := self.request.watch:
            end = len(self.request.prompt) + max(0, self.completion_tokens - 1)  # a stop string may cut it
            yield from (
                LensColumn(each, watch.layers, self._pinned) for each in event.columns if each.position < end
            )
        if self.thoughts and (thinking := self.thoughts.take()):
            yield Thinking(thinking)
        if self._calls:
            yield from self._calls.read(text, is_last=self.finish_reason is not None)
        elif text:
            yield Text(text)
        if self.finish_reason:
            yield self._end()

    def _scores(self, event: TokenEvent, kept: int) -> Iterator[Event]:
        if self._owes_prompt:
            self._owes_prompt = False
            yield ScoredPrompt(self.request.prompt, event.prompt_logprobs)
        for count, (token, logprob) in enumerate(zip(event.tokens[:kept], event.logprobs, strict=False), 1):
            yield ScoredToken(token, logprob, event.finish_reason == "stop" and count == len(event.tokens))

    def _end(self) -> End:
        # A stop string may have cut a call short.
        if self.finish_reason == "length" or (self._calls and self._calls.is_inside_call):
            cut_call = self._calls.cut_call if self._calls else None
            return End("length", cut_call, is_loop=self._transcript.is_loop)
        matched = self._transcript.stop_string
        reason: Literal["tool_calls", "stop"] = "tool_calls" if self._calls and self._calls.calls else "stop"
        return End(reason, None, matched if matched in self._asked_stops else None)

    def _call_id(self, number: int) -> str:
        """Like the rest of the reply, a function of the request. It is spelt out so as to stay the same."""
        request = self.request
        parts = [repr(request.seed), repr(request.prompt), repr(number)]
        for start, stop, digest in request.spans:
            size = request.media[digest].size
            parts.append(f"ImageSpan({start=}, {stop=}, {size=}, {digest=})")
        identity = f"({', '.join(parts)})"
        return "call_" + hashlib.sha256(identity.encode()).hexdigest()[:24]


def text_choices(
    card: ModelCard,
    prompts: Sequence[tuple[int, ...]],
    negative_prompt: tuple[int, ...] | None,
    options: Options,
) -> list[Choice]:
    """`n` for each prompt, in order."""
    requests = make_requests(
        card,
        replace(options, thinking_budget=None),  # raw text has no thought that is told from its answer
        list(map(ChatPrompt, prompts)),
        None if negative_prompt is None else ChatPrompt(negative_prompt),
        reply_grammar(card.tokenizer, options.output_format),
    )
    return [Choice(each, card, options) for each in requests]


async def chat_choices(
    admission: Admission, card: ModelCard, conversation: Conversation, options: Options
) -> list[Choice]:
    form = options.output_format

    def encode(chat: Conversation) -> ChatPrompt:
        return chat_prompt(card, chat, form, options.cache_scope, admission.hold)

    def prompt_for(chat: Conversation) -> FittedPrompt:
        fitted = fitted_prompt(card, chat, options.max_tokens, encode)
        admission.hold_tokens(min(len(fitted.prompt.tokens), card.context))  # a longer one will be refused
        return fitted

    def prepare(conversation: Conversation) -> list[Choice]:
        prompt, dropped_turns = prompt_for(conversation)
        is_guided = options.guidance_scale != 1
        negative = prompt_for(negative_conversation(conversation)).prompt if is_guided else None
        thought = thought_after(card, conversation, form, prompt.tokens)
        grammar = reply_grammar(card.tokenizer, form, conversation.toolset, thought)
        admission.hold(len(grammar or ""))
        requests = make_requests(card, options, [prompt], negative, grammar)
        return [Choice(each, card, options, conversation, dropped_turns) for each in requests]

    return await work_on(
        admission, card, conversation, options.cache_scope, prepare, is_long=form is not None
    )
