"""The fields that completions and chats have in common, as `Options`."""

from typing import Any

from gemma_engine.errors import RequestError
from gemma_engine.types import Penalties
from serve_app.api.core.options import Options
from serve_app.api.core.output_format import ChoiceFormat, JsonFormat, OutputFormat, RegexFormat
from serve_app.api.core.requests import cache_scope
from serve_app.api.openai.schemas import ChatBody, GenerationBody


def options_of(body: GenerationBody, client: bytes, **own: Any) -> Options:
    """`own` are the options that the route spells in its own way."""
    return Options(
        cache_scope=cache_scope(client, body.cache_salt),
        n=body.n,
        min_tokens=body.min_tokens,
        ignore_eos=body.ignore_eos,
        stop=body.stop,
        seed=body.seed,
        temperature=body.temperature,
        top_k=body.top_k,
        top_p=body.top_p,
        min_p=body.min_p,
        penalties=Penalties(body.presence_penalty, body.frequency_penalty, body.repetition_penalty),
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        output_format=output_format_of(body),
        guidance_scale=body.guidance_scale,
        lens=body.lens,
        interventions=body.interventions,
        **own,
    )


def output_format_of(body: GenerationBody) -> OutputFormat | None:
    form, outputs = body.response_format, body.structured_outputs
    if (form.type != "text") + (outputs.regex is not None) + (outputs.choice is not None) > 1:
        raise RequestError("send only one of response_format, a regex and a choice", "structured_outputs")
    if outputs.regex is not None:
        return RegexFormat("structured_outputs.regex", outputs.regex)
    if outputs.choice is not None:
        return ChoiceFormat("structured_outputs.choice", outputs.choice)
    if form.type != "json_schema":
        return JsonFormat("response_format", {"type": "object"}) if form.type == "json_object" else None
    if not (named := form.json_schema):
        raise RequestError("response_format needs a json_schema with a schema", "response_format.json_schema")
    description = named.description if isinstance(body, ChatBody) and body.show_schema else None
    return JsonFormat("response_format.json_schema.schema", named.definition, named.strict, description)
