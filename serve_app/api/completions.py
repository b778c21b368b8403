"""POST /v1/completions."""

from typing import Any

from fastapi import APIRouter, Request, Response

from gemma_engine import spec
from gemma_engine.errors import RequestError
from gemma_engine.spec import TokenEvent
from gemma_engine.text import Tokenizer
from serve_app.api.body import documented, off_loop, read_body
from serve_app.api.choice import Choice
from serve_app.api.grammars import is_structured, reply_grammar
from serve_app.api.logprobs import LogprobTable
from serve_app.api.models import find_pool
from serve_app.api.prompts import INLINE_CHARACTERS, check_length, make_requests
from serve_app.api.reply import Envelope, Reply
from serve_app.api.schemas import MAX_PROMPTS, CompletionBody

routes = APIRouter()

DEFAULT_MAX_TOKENS = 16  # OpenAI's
MAX_PROMPT_LOGPROBS = 4_000_000  # alternatives included: each takes about 200 bytes until it is sent
_ENVELOPE = Envelope("cmpl", "text_completion", "text_completion")


@routes.post("/v1/completions", openapi_extra=documented(CompletionBody))
async def complete(request: Request) -> Response:
    body = await read_body(request, CompletionBody)
    pool = find_pool(request, body.model)
    card = pool.card
    if len(body.prompt) * body.n > MAX_PROMPTS:
        raise RequestError(f"prompts times n is over the limit of {MAX_PROMPTS}", "n")
    check_length(card, max((len(sent) for sent in body.prompt if isinstance(sent, str)), default=0), "prompt")

    def prepare() -> list[Choice]:
        choices: list[Choice] = []
        fields = {"logprobs": body.logprobs, "prompt_logprobs": body.echo and body.logprobs is not None}
        grammar = reply_grammar(body)
        negative = None
        if body.guidance_scale != 1:
            check_length(card, len(body.negative_prompt), "negative_prompt")
            negative = card.tokenizer.encode_prompt(body.negative_prompt, body.add_special_tokens).tokens
        for sent in body.prompt:
            tokens, supplied = card.tokenizer.encode_prompt(sent, body.add_special_tokens)
            for sequence in make_requests(
                card,
                body,
                request.state.client,
                tokens,
                body.max_tokens,
                DEFAULT_MAX_TOKENS,
                negative,
                grammar=grammar,
                **fields,
            ):
                choices.append(CompletionChoice(len(choices), sequence, card.tokenizer, body, supplied))
        scored = sum(len(choice.request.prompt) for choice in choices if choice.request.prompt_logprobs)
        if scored * (1 + (body.logprobs or 0)) > MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"this asks for more than the limit of {MAX_PROMPT_LOGPROBS:,} prompt logprobs", "logprobs"
            )
        return choices

    is_long = (
        is_structured(body)
        or sum(map(len, [*body.prompt, body.negative_prompt])) * body.n > INLINE_CHARACTERS
    )
    return Reply(pool, await off_loop(prepare, is_long), body, _ENVELOPE)


class CompletionChoice(Choice):
    def __init__(
        self, index: int, request: spec.Request, tokenizer: Tokenizer, body: CompletionBody, supplied: int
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
