"""POST /v1/completions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response

from gemma_engine.errors import RequestError
from gemma_engine.text import Prompt
from serve_app.api.core.admission import Admission, admission_of
from serve_app.api.core.body import documented, read_body
from serve_app.api.core.choice import text_choices
from serve_app.api.core.events import Event, ScoredPrompt, ScoredToken, Text
from serve_app.api.core.generating import GeneratingResponse
from serve_app.api.core.models import ServedModel, queue_for
from serve_app.api.core.options import Options
from serve_app.api.core.requests import INLINE_CHARACTERS, check_length
from serve_app.api.core.schema import MAX_PROMPTS
from serve_app.api.openai.logprobs import LogprobTable
from serve_app.api.openai.options import options_of
from serve_app.api.openai.reply import ChoicesTranslator
from serve_app.api.openai.schemas import CompletionBody

routes = APIRouter()

DEFAULT_MAX_TOKENS = 16  # OpenAI's
MAX_PROMPT_LOGPROBS = 4_000_000  # alternatives included: each takes about 200 bytes until it is sent


@routes.post("/v1/completions", openapi_extra=documented(CompletionBody))
async def complete(request: Request) -> Response:
    body = await read_body(request, CompletionBody)
    model = await queue_for(request, body)
    if len(body.prompt) * body.n > MAX_PROMPTS:
        raise RequestError(f"prompts times n is over the limit of {MAX_PROMPTS}", "n")
    options = options_of(
        body,
        request,
        max_tokens=body.max_tokens,
        default_max_tokens=DEFAULT_MAX_TOKENS,
        logprobs=body.logprobs,
        prompt_logprobs=body.echo and body.logprobs is not None,
    )
    size = sum(map(len, [*body.prompt, body.negative_prompt])) * body.n
    is_long = options.output_format is not None or size > INLINE_CHARACTERS
    admission = admission_of(request)
    return await admission.run(partial(_prepare, admission, model, body, options), is_long)


def _prepare(admission: Admission, model: ServedModel, body: CompletionBody, options: Options) -> Response:
    card = model.card

    def encode(sent: str | list[int], param: str) -> Prompt:
        if isinstance(sent, str):
            check_length(card, len(sent), param)
        prompt = card.tokenizer.encode_prompt(sent, body.add_special_tokens)
        admission.hold_tokens(min(len(prompt.tokens), card.context))  # a longer one is about to be refused
        return prompt

    prompts = [encode(sent, "prompt") for sent in body.prompt]
    negative = encode(body.negative_prompt, "negative_prompt").tokens if body.guidance_scale != 1 else None
    if body.echo:
        admission.hold_tokens(body.n * sum(len(prompt.tokens) for prompt in prompts))
    admission.hold_tokens(len(negative or ()) * (len(prompts) - 1))  # it is checked and sent with each
    choices = text_choices(card, [prompt.tokens for prompt in prompts], negative, options)
    scored = sum(len(choice.request.prompt) for choice in choices) if options.prompt_logprobs else 0
    if scored * (1 + (body.logprobs or 0)) > MAX_PROMPT_LOGPROBS:
        message = f"this asks for more than the limit of {MAX_PROMPT_LOGPROBS:,} prompt logprobs"
        raise RequestError(message, "logprobs")
    return GeneratingResponse(model, choices, CompletionTranslator(model, body, prompts), body, body.n)


class CompletionTranslator(ChoicesTranslator):
    id_prefix = "cmpl"
    object = "text_completion"
    chunk_object = "text_completion"
    no_content: ClassVar = {"text": ""}

    def __init__(self, model: ServedModel, body: CompletionBody, prompts: Sequence[Prompt]) -> None:
        super().__init__(model, body)
        self._prompts = prompts
        texts = [
            sent if isinstance(sent, str) else self._tokenizer.decode(sent)
            for sent in body.prompt
            if body.echo
        ]
        self._unsent_echoes = dict(enumerate(text for text in texts for _ in range(body.n)))
        count = 0 if body.logprobs is None else len(prompts) * body.n
        self._tables = {index: LogprobTable(self._tokenizer) for index in range(count)}

    def _is_news(self, index: int, events: Sequence[Event]) -> bool:
        return bool(events or self._unsent_echoes.get(index))

    def _content(self, index: int, events: Sequence[Event]) -> dict[str, Any]:
        echo = self._unsent_echoes.pop(index, "")
        return {
            "text": echo + "".join(event.text for event in events if isinstance(event, Text)),
            "logprobs": self._logprobs(index, events, len(echo)) if self._tables else None,
        }

    def _logprobs(self, index: int, events: Sequence[Event], echo_length: int) -> dict[str, Any]:
        table = self._tables[index]
        supplied = self._prompts[index // self._body.n].supplied
        for event in events:
            if isinstance(event, ScoredPrompt):
                # Our own BOS is left out, and the client's first token has no logprob, as at OpenAI.
                table.extend(zip(event.tokens[supplied:], [None, *event.logprobs[supplied:]], strict=False))
                table.continue_at(echo_length)
            elif isinstance(event, ScoredToken):
                table.extend([(event.token, event.logprob)])
        return table.take()
