"""POST /v1/completions."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from gemma_engine import types
from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.text import Prompt, Tokenizer
from gemma_engine.types import TokenEvent
from serve_app.api.body import documented, off_loop, read_body
from serve_app.api.choice import Choice
from serve_app.api.grammars import is_structured, reply_grammar
from serve_app.api.logprobs import LogprobTable
from serve_app.api.models import find_dispatcher
from serve_app.api.prompts import INLINE_CHARACTERS, check_length, make_requests
from serve_app.api.response import ChoicesResponse, Envelope
from serve_app.api.schemas import MAX_PROMPTS, CompletionBody

routes = APIRouter()

DEFAULT_MAX_TOKENS = 16  # OpenAI's
MAX_PROMPT_LOGPROBS = 4_000_000  # alternatives included: each takes about 200 bytes until it is sent
_ENVELOPE = Envelope("cmpl", "text_completion", "text_completion")


@routes.post("/v1/completions", openapi_extra=documented(CompletionBody))
async def complete(request: Request) -> Response:
    body = await read_body(request, CompletionBody)
    dispatcher = find_dispatcher(request, body.model)
    if len(body.prompt) * body.n > MAX_PROMPTS:
        raise RequestError(f"prompts times n is over the limit of {MAX_PROMPTS}", "n")
    size = sum(map(len, [*body.prompt, body.negative_prompt])) * body.n
    prepare = partial(_choices, dispatcher.card, body, request.state.client)
    choices = await off_loop(prepare, is_structured(body) or size > INLINE_CHARACTERS)
    return ChoicesResponse(dispatcher, choices, body, _ENVELOPE)


def _choices(card: ModelCard, body: CompletionBody, client: bytes) -> list[Choice]:
    def encode(sent: str | list[int], param: str) -> Prompt:
        if isinstance(sent, str):
            check_length(card, len(sent), param)
        return card.tokenizer.encode_prompt(sent, body.add_special_tokens)

    prompts = [encode(sent, "prompt") for sent in body.prompt]
    is_guided = body.guidance_scale != 1
    sequences = make_requests(
        card,
        body,
        client,
        [prompt.tokens for prompt in prompts],
        max_tokens=body.max_tokens,
        default_max_tokens=DEFAULT_MAX_TOKENS,
        negative_prompt=encode(body.negative_prompt, "negative_prompt").tokens if is_guided else None,
        grammar=reply_grammar(body),
        logprobs=body.logprobs,
        prompt_logprobs=body.echo and body.logprobs is not None,
    )
    scored = sum(len(sequence.prompt) for sequence in sequences if sequence.prompt_logprobs)
    if scored * (1 + (body.logprobs or 0)) > MAX_PROMPT_LOGPROBS:
        message = f"this asks for more than the limit of {MAX_PROMPT_LOGPROBS:,} prompt logprobs"
        raise RequestError(message, "logprobs")
    return [
        CompletionChoice(index, sequence, card.tokenizer, body, prompts[index // body.n].supplied)
        for index, sequence in enumerate(sequences)
    ]


class CompletionChoice(Choice):
    def __init__(
        self, index: int, request: types.Request, tokenizer: Tokenizer, body: CompletionBody, supplied: int
    ) -> None:
        super().__init__(index, request, tokenizer, body)
        sent, self._supplied = body.prompt[index // body.n], supplied
        self._table = None if body.logprobs is None else LogprobTable(tokenizer)
        self._scores_prompt = request.prompt_logprobs
        self._echo = ""
        if body.echo:
            self._echo = sent if isinstance(sent, str) else tokenizer.decode(sent)
            self._unsent.append(self._echo)

    @property
    def has_news(self) -> bool:
        return super().has_news or bool(self._table)

    def read(self, event: TokenEvent) -> None:
        before = self.completion_tokens
        super().read(event)
        if self._table is None:
            return
        if self._scores_prompt:
            # A BOS that we supplied is left out, and the client's first token has no logprob, as at OpenAI.
            scores = [None, *event.prompt_logprobs[self._supplied :]]
            self._table.extend(zip(self.request.prompt[self._supplied :], scores, strict=False))
            self._table.continue_at(len(self._echo))
            self._scores_prompt = False
        self._table.extend(zip(event.tokens[: self.completion_tokens - before], event.logprobs, strict=False))

    def _take_content(self, streamed: bool) -> dict[str, Any]:
        return {
            "text": self._take_text(),
            "logprobs": None if self._table is None else self._table.take(),
            "finish_reason": self.finish_reason,
        }
