"""POST /v1/completions."""

from typing import Any

from fastapi import APIRouter, Request, Response

from gemma_engine.spec import ModelCard, TokenEvent
from serve_app.api.body import read_body
from serve_app.api.choice import Choice
from serve_app.api.logprobs import LogprobTable
from serve_app.api.models import find_pool
from serve_app.api.prompts import check_length, make_request, tokenise
from serve_app.api.reply import Envelope, Reply
from serve_app.api.schemas import CompletionBody

routes = APIRouter()

DEFAULT_MAX_TOKENS = 16  # OpenAI's
_ENVELOPE = Envelope("cmpl", "text_completion", "text_completion")


@routes.post("/v1/completions")
async def complete(request: Request) -> Response:
    body = await read_body(request, CompletionBody)
    pool = find_pool(request, body.model)
    card = pool.card
    lengths = [len(prompt) for prompt in body.prompt if isinstance(prompt, str)]
    check_length(card, max(lengths, default=0), "prompt")
    choices = await tokenise(
        lambda: [CompletionChoice(index, card, body) for index in range(len(body.prompt))], sum(lengths)
    )
    return Reply(pool, choices, body, _ENVELOPE)


class CompletionChoice(Choice):
    def __init__(self, index: int, card: ModelCard, body: CompletionBody) -> None:
        sent = body.prompt[index]
        tokens, self._supplied = card.tokenizer.encode_prompt(sent, body.add_special_tokens)
        request = make_request(
            card,
            body,
            tokens,
            body.max_tokens,
            DEFAULT_MAX_TOKENS,
            logprobs=body.logprobs,
            prompt_logprobs=body.echo and body.logprobs is not None,
        )
        super().__init__(index, request, card.tokenizer, body.stop)
        self._table = None if body.logprobs is None else LogprobTable(card.tokenizer)
        self._scores_prompt = request.prompt_logprobs
        self._echo = ""
        if body.echo:
            self._echo = sent if isinstance(sent, str) else card.tokenizer.decode(sent)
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

    def render(self, streamed: bool) -> dict[str, Any]:
        return {
            "index": self.index,
            "text": self._take_text(),
            "logprobs": None if self._table is None else self._table.take(),
            "finish_reason": self.finish_reason,
        }
