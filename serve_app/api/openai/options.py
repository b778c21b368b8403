"""The fields that completions and chats have in common, as `Options`."""

from collections.abc import Iterator
from typing import Any

from fastapi import Request

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from serve_app.api.core.options import Options, sampling_options
from serve_app.api.core.output_format import (
    ChoiceFormat,
    GrammarFormat,
    JsonFormat,
    OutputFormat,
    RegexFormat,
)
from serve_app.api.openai.schemas import ONE_FORMAT, ChatBody, GenerationBody

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # the models know only off and on


def options_of(body: GenerationBody, request: Request, **own: Any) -> Options:
    """`own` are the options that the route spells in its own way."""
    return sampling_options(
        body,
        request,
        n=body.n,
        min_tokens=body.min_tokens,
        ignore_eos=body.ignore_eos,
        stop=body.stop,
        stop_tokens=frozenset(body.stop_token_ids),
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        output_format=output_format_of(body),
        guidance_scale=body.guidance_scale,
        lens=body.lens,
        interventions=body.interventions,
        workspace_off=body.workspace_off,
        **own,
    )


def output_format_of(body: GenerationBody) -> OutputFormat | None:
    formats = list(_formats(body))
    if formats[1:]:
        raise RequestError(ONE_FORMAT, "structured_outputs")
    return formats[0] if formats else None


def thinks_at(effort: str | None, card: ModelCard, param: str) -> bool | None:
    """Clients send an effort to any model, so one that cannot think ignores it."""
    if effort is None or not card.tokenizer.thoughts:
        return None
    if effort not in EFFORTS:
        raise RequestError(f"{param} must be one of {', '.join(EFFORTS)}", param)
    return effort != "none"


def _formats(body: GenerationBody) -> Iterator[OutputFormat]:
    form = body.response_format
    outputs = body.structured_outputs
    if outputs.regex is not None:
        yield RegexFormat("structured_outputs.regex", outputs.regex)
    if outputs.choice is not None:
        yield ChoiceFormat("structured_outputs.choice", outputs.choice)
    if outputs.grammar:
        yield GrammarFormat("structured_outputs.grammar", outputs.grammar)
    if outputs.definition is not None:
        yield JsonFormat("structured_outputs.json", outputs.definition)
    if form.type == "json_object" or outputs.json_object:
        yield JsonFormat("response_format", {"type": "object"})
    if form.type == "json_schema":
        if not (named := form.json_schema):
            raise RequestError("response_format needs a json_schema", "response_format.json_schema")
        description = named.description if isinstance(body, ChatBody) and body.show_schema else None
        yield JsonFormat("response_format.json_schema.schema", named.definition, named.strict, description)
